"""The shipped configs, made small and without pretrained weights."""

from mmengine import Config

from tests.mmdetection.helpers import shipped

CONFIGS = {
    "faster_rcnn": ("mmdet", "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"),
    "mask_rcnn": ("mmdet", "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py"),
    "retinanet": ("mmdet", "retinanet/retinanet_r50_fpn_1x_coco.py"),
    "reppoints": ("mmdet", "reppoints/reppoints-moment_r50_fpn-gn_head-gn_1x_coco.py"),  # deformable
    "dyhead": ("mmdet", "dyhead/atss_r50_fpn_dyhead_1x_coco.py"),  # modulated deformable
    "guided_anchoring": ("mmdet", "guided_anchoring/ga-retinanet_r50_fpn_1x_coco.py"),  # masked convolution
    "oriented_rcnn": ("mmrotate", "oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py"),
    "rotated_rtmdet": ("mmrotate", "rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py"),
}
_SMALL = {
    "init_cfg": None,
    "fc_out_channels": 32,
    "conv_out_channels": 32,
    "stacked_convs": 1,
    "num_blocks": 1,
    "nms_pre": 100,
    "max_per_img": 20,
    "num": 32,
    "score_thr": 0.0,
    "loc_filter_thr": 0.0,
}


def _shrink(node, narrow):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if key in _SMALL:
            node[key] = _SMALL[key]
        elif narrow and key in ("in_channels", "out_channels", "feat_channels", "point_feat_channels"):
            node[key] = 32 if value == 256 else [16, 32, 64, 128]
        elif value == "SyncBN":
            node[key] = "BN"
        elif isinstance(value, (dict, list)):
            _shrink(value, narrow)


def small_config(name):
    package, path = CONFIGS[name]
    config = Config.fromfile(shipped(package, f"configs/{path}"))
    if resnet := config.model.backbone.type.endswith("ResNet"):
        config.model.backbone.update(depth=18, base_channels=16, stem_channels=16)
    _shrink(config.model, narrow=resnet)
    return config
