"""`kvrelay plan`: prints the cluster that `serve` would start, without starting anything."""

import json
import sys
from collections.abc import Collection

from deploy.config.validation import check_together, unequal_ranks
from deploy.planning.cards import parse_cards
from wire.errors import StartupError
from wire.settings import Settings


def show_plan(
    settings: Settings, stated: Collection[str], gpus: str | None, *, as_json: bool
) -> None:
    cards = None if gpus is None else parse_cards(gpus)  # before the imports, which take seconds
    check_together(settings)
    from deploy.planning.gpu_plan import GpuPlan
    from deploy.planning.model_profile import read_model
    from deploy.resources.devices import find_cards

    if not (cards := cards or find_cards(settings)):
        raise StartupError("serve would use no GPU here; name a machine's, like --gpus 8xH100")
    config = read_model(settings)
    plan = GpuPlan.of(settings, stated, config, cards)
    warnings = plan.warnings()
    if warning := unequal_ranks(plan.applied_to(settings)):
        warnings.append(warning)
    if config.transformers:
        warnings.append(config.transformers.notice)
    if settings.ray_address:
        warnings.append("with --ray-address serve makes no plan, so give it the plan's flags")
    elif settings.device == "cpu":
        warnings.append("with --device cpu serve uses no GPU, and follows no plan")
    if as_json:
        print(json.dumps(plan.to_json() | {"warnings": warnings}))
        return
    print(plan.summary, *(f"  {reason}." for reason in plan.reasons()), sep="\n", flush=True)
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)
