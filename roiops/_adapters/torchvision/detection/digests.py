"""The code that the replacements reproduce, as `stock.digest` gives it under torchvision 0.26 and 0.29.

Where a newer torchvision has changed a function, bring the replacement into line and add the new digest.
"""

DIGESTS = {
    "ops.boxes": {
        "nms": "02f46b88da12 74389bf1bd25",
        "batched_nms": "01f9cefa7d2b",
        "clip_boxes_to_image": "f1673cb9cb53",
        "remove_small_boxes": "6d6231f31d21",
        "box_iou": "8bdd7974a1fe ed3c67134e32",
        "_box_inter_union": "b67fa9810f56",
        "box_area": "b832922dd8b1",
    },
    "ops._utils": {
        "_loss_inter_union": "c9c2ee45d2e3",
    },
    "ops.focal_loss": {
        "sigmoid_focal_loss": "66c6df71a016",
    },
    "models.detection._utils": {
        "encode_boxes": "19482a013cde",
        "_topk_min": "97c1c45751b3",
        "BalancedPositiveNegativeSampler.__call__": "ce3bf3645784",
        "BoxCoder.encode_single": "27abde97d9a7",
        "BoxCoder.decode": "fed0693c6e6c",
        "BoxCoder.decode_single": "7c1d405f953a",
        "BoxLinearCoder.encode": "4110e568f7eb",
        "BoxLinearCoder.decode": "cf676fb3aba8",
        "Matcher.__call__": "75e329170289",
        "Matcher.set_low_quality_matches_": "b80f586bbd3c",
        "SSDMatcher.__call__": "3ef0795b133d",
    },
    "models.detection.anchor_utils": {
        "AnchorGenerator.forward": "53720283c3dc",
        "AnchorGenerator.grid_anchors": "b562820ca942",
        "AnchorGenerator.set_cell_anchors": "60f05b37d46b",
        "DefaultBoxGenerator.forward": "6fd48213b2ed",
        "DefaultBoxGenerator._grid_default_boxes": "8af1e724b2ca",
    },
    "models.detection.transform": {
        "_resize_image_and_masks": "63ddf722a1c0",
        "resize_boxes": "9d0bccdd1f99",
        "resize_keypoints": "adc86db8c580",
        "GeneralizedRCNNTransform.forward": "dbc620c78a04",
        "GeneralizedRCNNTransform.normalize": "f6ddb310acbd",
        "GeneralizedRCNNTransform.torch_choice": "27f2a3213ea8",
        "GeneralizedRCNNTransform.resize": "1409ccb9c8b7",
        "GeneralizedRCNNTransform.max_by_axis": "80be03612028",
        "GeneralizedRCNNTransform.batch_images": "c6cc2e3ef1ba",
        "GeneralizedRCNNTransform.postprocess": "6946f50c0c22",
    },
    "models.detection.rpn": {
        "permute_and_flatten": "8ee0f8331ecd",
        "concat_box_prediction_layers": "01966f01f34e",
        "RegionProposalNetwork.forward": "1804307a9720",
        "RegionProposalNetwork.filter_proposals": "e3c9f3e19e90",
        "RegionProposalNetwork._get_top_n_idx": "3e5eb48701a7",
        "RegionProposalNetwork.assign_targets_to_anchors": "32670e5df106",
        "RegionProposalNetwork.compute_loss": "465e525fa4cc",
    },
    "models.detection.roi_heads": {
        "expand_boxes": "3a4d4a802cda",
        "expand_masks": "5116400b7d56",
        "paste_mask_in_image": "1618e3ac7ec3",
        "paste_masks_in_image": "dbf4944316b3",
        "RoIHeads.assign_targets_to_proposals": "179551ef6798",
        "RoIHeads.subsample": "2bb26260c4d2",
        "RoIHeads.postprocess_detections": "b3ba591911d7",
    },
    "models.detection.retinanet": {
        "RetinaNet.compute_loss": "d88060d8c089",
        "RetinaNet.postprocess_detections": "32bcaabbfee9",
        "RetinaNetClassificationHead.compute_loss": "2a2b1e211470",
    },
    "models.detection.fcos": {
        "FCOS.compute_loss": "122ee528310e",
        "FCOS.postprocess_detections": "98e66f93e766",
        "FCOSHead.compute_loss": "8f240acd0f94",
    },
    "models.detection.ssd": {
        "SSD.forward": "7d64fb6a3aa0",
        "SSD.compute_loss": "7348d2f20261",
        "SSD.postprocess_detections": "bd27e9466c1d",
    },
}
