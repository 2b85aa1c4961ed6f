"""OpenCV's DNN module, with the engine of OpenCV 5."""

from flow2onnx.targets.support_table import support_table
from flow2onnx.targets.target import Target
from flow2onnx.targets.unshared_dequantizers import unshare_dequantizers

OPENCV = Target(
    name="opencv",
    tables=(support_table("opencv"),),
    last_edits=(unshare_dequantizers,),
    runners=("flow2onnx.verify.runners.opencv",),
)
