"""Whether this machine or a cluster has the CPUs and GPUs that a recipe asks for."""

from keystitch.config.recipe import Recipe
from keystitch.errors import UsageError
from keystitch.runtime import cluster, machine
from keystitch.runtime.cluster import Resources


def _gpus_to_generate(recipe: Recipe) -> int:
    return recipe.generate.gpus or int(recipe.generate.device == "cuda")


def _gpus_needed(recipe: Recipe, resources: Resources, *, trains: bool, generates: bool) -> int:
    """A job with `device: auto` needs GPUs only where it will use them."""
    devices = ("cuda", "auto") if resources.gpus else ("cuda",)
    training = [one.workers for one in map(recipe.train_settings, recipe.methods) if trains and one.device in devices]
    return max([*training, _gpus_to_generate(recipe) if generates else 0])


def check_resources(recipe: Recipe, resources: Resources, *, trains: bool = True, generates: bool = True) -> None:
    if recipe.ray_autoscaling and not resources.is_local:
        return
    advice = (
        "" if resources.is_local else " If it grows on demand, set ray_autoscaling, or add --autoscaling to submit."
    )
    gpus = _gpus_needed(recipe, resources, trains=trains, generates=generates)
    for name, needed, present in (("GPU", gpus, resources.gpus), ("CPU", 1, resources.cpus)):
        if present < needed:
            place = "this machine" if resources.is_local else "the cluster"
            raise UsageError(
                f"the job needs {needed:g} {name}{'s' * (needed != 1)}, and {place} has {present:g}.{advice}"
            )
    on_cpu = recipe.train.device == "cpu" or not resources.gpus
    if trains and on_cpu and recipe.train.precision == "float16":
        raise UsageError("train.precision: float16 needs a GPU")


def own_resources() -> Resources:
    import torch

    return Resources(cores := machine.cores(), torch.cuda.device_count(), cores, machine.memory_bytes(), is_local=True)


def _runs_here(recipe: Recipe, engine: str) -> bool:
    return engine == "local" or not cluster.external_address(recipe.ray_address)


def check_can_train(recipe: Recipe) -> None:
    """Call this before a model is replaced. On the user's cluster, a stage waits for its GPUs and does not fail."""
    if _runs_here(recipe, recipe.train.engine):
        check_resources(recipe.model_copy(update={"compare": []}), own_resources(), generates=False)


def check_can_generate(recipe: Recipe) -> None:
    """Call this before an output is replaced."""
    if _gpus_to_generate(recipe) and _runs_here(recipe, recipe.generate.engine):
        check_resources(recipe, own_resources(), trains=False)
