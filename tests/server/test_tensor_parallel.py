"""A mixture of experts over two processes, with real collectives."""

import openai
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from omnirt.models.causal_lm.tiny import write_decoder
from omnirt.platforms.cpu.host import usable_cores
from tests.support.server import Server, gone, wait_until

QUESTION = "Why is the sky blue? " * 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("moe"), "qwen3_moe", max_position_embeddings=2**15)


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--tensor-parallel-size", 2, "--dtype", "float32", "--max-num-batched-tokens", 48) as server:
        yield server


def logprobs(server):
    reply = server.chat(QUESTION, max_tokens=12, logprobs=True, extra_body={"ignore_eos": True})
    return torch.tensor([entry.logprob for entry in reply.choices[0].logprobs.content])


def test_two_ranks_give_transformers_result_and_listen_on_loopback_only(server, folder):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True)
    tokens, expected = list(chat["input_ids"]), []
    for _ in range(12):
        best = model(torch.tensor([tokens])).logits[0, -1].detach().log_softmax(0).max(0)
        tokens.append(int(best.indices))
        expected.append(best.values)
    torch.testing.assert_close(logprobs(server), torch.stack(expected), atol=1e-4, rtol=0)
    ports = [c.laddr.ip for n in (0, 1) for c in server.worker(n).net_connections() if c.status == psutil.CONN_LISTEN]
    assert ports and set(ports) <= {"127.0.0.1", "::1"}


@pytest.mark.skipif(usable_cores() < 2, reason="the ranks share one core")
def test_each_rank_has_cores_of_its_own(server):
    assert not set(server.worker(0).cpu_affinity()) & set(server.worker(1).cpu_affinity())


def test_loss_of_one_rank_restarts_both(server):
    expected, leader = logprobs(server), server.worker(0)
    with server.chat("Hi", stream=True, extra_body={"ignore_eos": True}) as stream:
        server.worker(1).kill()
        with pytest.raises(openai.APIError, match=r"stage 0 \(llm\): the worker was killed"):
            list(stream)
    wait_until(lambda: gone(leader) and server.http.get("/health").is_success, "both ranks anew")
    torch.testing.assert_close(logprobs(server), expected, atol=1e-4, rtol=0)
