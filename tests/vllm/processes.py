import psutil


def engine_of(parent):
    return next(child for child in parent.children(recursive=True) if child.name().startswith("VLLM::Engine"))


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
