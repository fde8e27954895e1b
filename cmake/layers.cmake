# The folders of the library, lowest first, each with those that it may include.
set(BACKFLOW_LAYERS
    "runtime:"
    "kernels: runtime"
    "graph: runtime"
    "ops: graph kernels"
    "controlflow: ops"
    "gradient: controlflow"
    "passes: controlflow"
    "exec: passes"
    "proto: runtime"
    "data: runtime"
    "onnx: proto passes gradient"
    "trace: gradient exec data"
    "layers: trace"
    "plot: exec"
    "train: gradient exec data plot"
    "predict: train"
    "jobs: predict onnx")
