"""Where each library calls deformable attention. Reading this imports none of them."""

from collections.abc import Callable
from typing import Any

from roiops._adapters.detr import extension, rfdetr
from roiops._adapters.detr.functions import attend, attend_by_method, attend_in_module
from roiops._adapters.replacement import Compiled, FailedImport, Function, Replacement, StandIn

# Each model of transformers has a copy of one of three functions.
TRANSFORMERS: dict[tuple[str, Callable[..., Any]], tuple[str, ...]] = {
    ("MultiScaleDeformableAttention.forward", attend_in_module): (
        *("deformable_detr", "grounding_dino", "mm_grounding_dino", "rt_detr", "lw_detr", "rf_detr"),
        *("omdet_turbo", "pp_doclayout_v2", "pp_doclayout_v3", "pp_doclayout_v4"),
    ),
    ("multi_scale_deformable_attention_v2", attend_by_method): ("rt_detr_v2", "d_fine", "deimv2"),
    ("multi_scale_deformable_attention", attend): ("mask2former", "oneformer"),
}
_GROUNDING_DINO = "groundingdino.models.GroundingDINO.ms_deform_attn"


def _compiled(module: str) -> list[Replacement]:
    functions = (Compiled(f"{module}:{name}", ours) for name, ours in extension.FUNCTIONS.items())
    return [StandIn(module, extension.find), *functions]


TABLE = [
    *(
        Function(f"transformers.models.{model}.modeling_{model}:{function}", ours)
        for (function, ours), models in TRANSFORMERS.items()
        for model in models
    ),
    Function("ultralytics.nn.modules.utils:multi_scale_deformable_attn_pytorch", attend),
    Function("rfdetr.models.ops.modules.ms_deform_attn:MSDeformAttn.forward", rfdetr.layer),
    *_compiled("MultiScaleDeformableAttention"),
    *_compiled("groundingdino._C"),
    FailedImport(f"{_GROUNDING_DINO}:_C", "groundingdino._C"),
    Function(f"{_GROUNDING_DINO}:multi_scale_deformable_attn_pytorch", attend),
]
