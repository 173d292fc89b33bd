"""`omnirt plan`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from omnirt.cli.flags import DeploymentFlags, with_deployment_flags
from omnirt.compat import vllm_omni
from omnirt.errors import ConfigError
from omnirt.units import size

if TYPE_CHECKING:
    from omnirt.engine.planning.memory import MemoryPlan


@with_deployment_flags
def plan(
    flags: DeploymentFlags,
    device_memory: Annotated[
        int | None,
        typer.Option(min=1, max=2**20, metavar="GIB", help="MemoryPlan for devices of this size, not these."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print the deployment that `serve` would load, and its memory plan. Loads no weights and needs no device."""
    import yaml

    from omnirt.engine.planning.dry_run import DryRunAccelerator, DryRunPlatform
    from omnirt.engine.planning.memory import make_plan
    from omnirt.pipelines.registry import open_pipeline
    from omnirt.platforms.discovery import load_platform, platform_names

    try:
        platform = load_platform(flags.device)
    except ConfigError:
        if flags.device == "cpu" or flags.device not in (*vllm_omni.PLATFORMS, *platform_names()):
            raise
        platform = None
    device = platform.name if platform else flags.device
    deployment, sources = flags.resolve(device)
    if device_memory:
        cards = platform is None or platform.dedicated_memory
        platform = (DryRunAccelerator if cards else DryRunPlatform)(device_memory * 2**30)
    memory = make_plan(open_pipeline(sources), deployment, platform) if sources else None
    resolved = deployment.resolved(len(memory.stages) if memory else None)
    refused = [str(found) for found in deployment.without_effect() if found.kind == "unsupported"]
    if as_json:
        ignored_keys = [*deployment.ignored_keys, *(memory.placement.ignored_keys if memory else ())]
        extra = {"unhonoured": ignored_keys} | ({"memory_plan": _as_dict(memory)} if memory else {"refused": refused})
        print(json.dumps(resolved | extra, indent=2))
        return
    # The rest is in comments, so that the whole output is a deploy file.
    print(yaml.safe_dump(resolved, sort_keys=False), end="")
    unnamed = ["this file names no model, so `serve` needs one", *(f"`serve` refuses {line}" for line in refused)]
    for line in [
        *(f"not honoured: {line}" for line in deployment.ignored_keys),
        *(describe(memory) if memory else unnamed),
    ]:
        print(f"# {line}")


def describe(memory: "MemoryPlan") -> list[str]:
    lines = [f"not honoured: {line}" for line in memory.placement.ignored_keys]
    commits = {spec.checkpoint.source: spec.checkpoint.commit for spec in memory.placement.specs}
    lines += [f"model {source} is at commit {commit}" for source, commit in commits.items() if commit]
    spread = [worker.devices for worker in memory.placement.workers] != [[0]]
    for stage in memory.stages:
        engine = "" if stage.engine == "omnirt" else f" on {stage.engine}"
        line = f"stage {stage.stage_id} ({stage.name}) {stage.model}{engine}, {stage.dtype}: "
        line += f"{'int8 ' * stage.int8}weights {size(stage.weight_bytes)}, working {size(stage.working_bytes)}"
        if stage.kv_bytes:
            line += f", KV {size(stage.kv_bytes)}, context {stage.scheduler_config.max_model_len}"
        requests = stage.scheduler_config.max_num_seqs
        line += f", {requests} request{'s' * (requests > 1)} at once"
        groups = ["+".join(map(str, replica.devices)) for replica in memory.placement.replicas(stage.stage_id)]
        line += "" if stage.on_device else ", on the host"
        lines.append(f"{line}; on device {' and '.join(groups)}" if spread else line)
    if memory.turned_on:
        last, settings = memory.stages[-1], " and ".join(memory.turned_on)
        lines.append(f"stage {last.stage_id} ({last.name}) does not fit as it is, so the plan turns on {settings}")
    if memory.sessions.possible:
        context = f", each with a context of {memory.sessions.context}" if memory.sessions.context else ""
        lines.append(f"realtime sessions: {memory.sessions.count} at once{context}; --max-sessions sets it")
    for budget in memory.budgets:
        room = (
            "; the device is not here to check" if budget.free_bytes is None else f" of {size(budget.free_bytes)} free"
        )
        lines.append(f"memory plan{f' for {budget.name}' if spread else ''}: {size(budget.total_bytes)}{room}")
    return lines


def _as_dict(memory: "MemoryPlan") -> dict[str, Any]:
    stages = [asdict(stage) for stage in memory.stages]
    for stage in stages:
        scheduler_config = stage.pop("scheduler_config")
        stage |= {name: scheduler_config[name] for name in ("kv_blocks", "max_model_len", "max_num_seqs")}
        stage["commit"] = memory.placement.specs[stage["stage_id"]].checkpoint.commit
        stage["replicas"] = [replica.devices for replica in memory.placement.replicas(stage["stage_id"])]
    sessions = memory.sessions
    plan = {"total_bytes": memory.total_bytes, "budgets": list(map(asdict, memory.budgets)), "stages": stages}
    plan |= {"turned_on": memory.turned_on} if memory.turned_on else {}
    return plan | ({"sessions": {"count": sessions.count, "context": sessions.context}} if sessions.possible else {})
