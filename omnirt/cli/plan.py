"""`omnirt plan`: prints the resolved deployment and its memory plan."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from omnirt.cli.flags import DeploymentFlags, with_deployment_flags
from omnirt.compat import vllm_omni
from omnirt.errors import ConfigError
from omnirt.logs import format_bytes

if TYPE_CHECKING:
    from omnirt.engine.planning.memory import MemoryPlan, StagePlan


@with_deployment_flags
def plan(
    flags: DeploymentFlags,
    device_memory: Annotated[
        int | None,
        typer.Option(min=1, max=2**20, metavar="GIB", help="Plan for devices with this much memory."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print the deployment that `serve` would load, and its memory plan. Loads no weights and needs no device."""
    import yaml

    from omnirt.engine.planning.devices import DryRunAccelerator, DryRunPlatform
    from omnirt.engine.planning.memory import make_plan
    from omnirt.pipelines.builder import build_pipeline
    from omnirt.platforms.discovery import load_platform, platform_names

    try:
        platform = load_platform(flags.device)
    except ConfigError:
        if flags.device == "cpu" or flags.device not in (*vllm_omni.PLATFORMS, *platform_names()):
            raise
        platform = None  # A known platform can be planned for on a machine that lacks it.
    device = platform.name if platform else flags.device
    deployment, sources = flags.resolve(device)
    if device_memory:
        accelerator = platform is None or platform.dedicated_memory
        platform = (DryRunAccelerator if accelerator else DryRunPlatform)(device_memory * 2**30)
    memory = make_plan(build_pipeline(sources), deployment, platform) if sources else None
    resolved = deployment.resolved(len(memory.stages) if memory else None)
    refused = [str(key) for key in deployment.find_ignored_keys() if key.kind == "unsupported"]
    if as_json:
        ignored_keys = [*deployment.ignored_keys, *(memory.placement.ignored_keys if memory else ())]
        extra = {"unhonoured": ignored_keys} | ({"memory_plan": _to_json(memory)} if memory else {"refused": refused})
        print(json.dumps(resolved | extra, indent=2))
        return
    # The rest is in comments, so that the whole output is a deploy file.
    print(yaml.safe_dump(resolved, sort_keys=False), end="")
    comments = [f"ignored: {line}" for line in deployment.ignored_keys]
    if memory:
        comments += describe_plan(memory)
    else:
        comments += ["this file names no model, so `serve` needs one", *(f"`serve` refuses {line}" for line in refused)]
    for line in comments:
        print(f"# {line}")


def describe_plan(memory: "MemoryPlan") -> list[str]:
    """Summarize a plan in lines for a person to read."""
    placement = memory.placement
    lines = [f"ignored: {line}" for line in placement.ignored_keys]
    commits = {spec.checkpoint.source: spec.checkpoint.commit for spec in placement.specs}
    lines += [f"model {source} is at commit {commit}" for source, commit in commits.items() if commit]
    show_devices = placement.devices != [0]
    for stage in memory.stages:
        groups = ("+".join(map(str, replica.devices)) for replica in placement.replicas(stage.stage_id))
        lines.append(_describe_stage(stage) + (f"; on device {' and '.join(groups)}" if show_devices else ""))
    if memory.turned_on:
        last, settings = memory.stages[-1], " and ".join(memory.turned_on)
        lines.append(f"stage {last.stage_id} ({last.name}) does not fit as it is, so the plan turns on {settings}")
    if memory.sessions.possible:
        context = f", each with a context of {memory.sessions.context} tokens" if memory.sessions.context else ""
        lines.append(f"realtime sessions: {memory.sessions.count} at once{context}; change this with --max-sessions")
    for budget in memory.budgets:
        title = f"memory plan for {budget.name}" if show_devices else "memory plan"
        free = (
            "the device is not here to check"
            if budget.free_bytes is None
            else f"{format_bytes(budget.free_bytes)} free"
        )
        lines.append(f"{title}: {format_bytes(budget.total_bytes)} needed, {free}")
    return lines


def _describe_stage(stage: "StagePlan") -> str:
    engine = "" if stage.engine == "omnirt" else f" on {stage.engine}"
    weights = "int8 weights" if stage.int8 else "weights"
    parts = [f"{weights} {format_bytes(stage.weight_bytes)}", f"working memory {format_bytes(stage.working_bytes)}"]
    if stage.kv_bytes:
        parts += [f"KV cache {format_bytes(stage.kv_bytes)}", f"context {stage.scheduler_config.max_model_len} tokens"]
    requests = stage.scheduler_config.max_num_seqs
    parts.append("1 request at a time" if requests == 1 else f"{requests} requests at once")
    if not stage.on_device:
        parts.append("on the host")
    return f"stage {stage.stage_id} ({stage.name}) {stage.model}{engine}, {stage.dtype}: {', '.join(parts)}"


def _to_json(memory: "MemoryPlan") -> dict[str, Any]:
    stages = [asdict(stage) for stage in memory.stages]
    for stage in stages:
        scheduler_config = stage.pop("scheduler_config")
        stage |= {name: scheduler_config[name] for name in ("kv_blocks", "max_model_len", "max_num_seqs")}
        stage["commit"] = memory.placement.specs[stage["stage_id"]].checkpoint.commit
        stage["replicas"] = [replica.devices for replica in memory.placement.replicas(stage["stage_id"])]
    result = {"total_bytes": memory.total_bytes, "budgets": list(map(asdict, memory.budgets)), "stages": stages}
    if memory.turned_on:
        result["turned_on"] = memory.turned_on
    if memory.sessions.possible:
        result["sessions"] = {"count": memory.sessions.count, "context": memory.sessions.context}
    return result
