import json

from tests.support.server import Server, wait_until


def test_cascade_stays_ready_while_the_diffusion_stage_beside_it_restarts(tiny_pipeline, tiny_model):
    apart = json.dumps({"1": {"devices": "1"}})
    with Server(tiny_pipeline("flux"), "--llm", tiny_model, "--dtype", "float32", "--stage-overrides", apart) as server:
        lost = server.worker(1)
        lost.kill()
        wait_until(lambda: "restarting it" in server.log, "the loss")
        (loading := wait_until(lambda: (new := server.worker(1)) != lost and new, "the restart")).suspend()
        try:
            health = server.http.get("/health").json()
            assert (health["status"], [each["status"] for each in health["replicas"]]) == ("degraded", ["up", "down"])
            assert server.http.get("/health/ready").status_code == 200
            assert server.chat("Hi", max_tokens=1).usage.completion_tokens == 1
            with server.client.realtime.connect(model="any") as session:
                assert session.recv().type == "session.created"
            assert server.http.post("/v1/images/generations", json={"prompt": "A fox"}).status_code == 503

            server.worker(0).kill()
            wait_until(lambda: server.http.get("/health/ready").status_code == 503, "the cascade's loss", 30)
        finally:
            loading.resume()
