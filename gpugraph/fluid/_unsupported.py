"""The names of Paddle 1.8 that gpugraph leaves out, each with its reason."""

from __future__ import annotations

PASSES = (
    "belongs to the graph passes of Paddle's quantization and compression, which gpugraph does not "
    "have: run the model as it is, or in 16 bits with gpugraph.compile"
)
COMPLEX = (
    "is for complex tensors, which gpugraph does not have: keep the real and imaginary parts in "
    "two tensors"
)
SERVERS = (
    "is for parameter servers, which gpugraph does not have: train in one process, or in "
    "several with `gpugraph launch`"
)
INCUBATE = (
    "is an experimental API that gpugraph does not have: write the training loop with "
    "an optimizer's minimize"
)

#: Rows of (module under `paddle`, names, reason). The reason continues a sentence about the name.
_ROWS = [
    ("dataset", "conll05", "is not built in: read the CoNLL files with a reader of your own"),
    ("dataset", "mq2007", "comes as a RAR archive, which Python cannot open: unpack and read it"),
    ("dataset", "sentiment", "only wraps NLTK: use nltk.corpus.movie_reviews, or dataset.imdb"),
    ("", "complex", COMPLEX),
    ("incubate", "hapi", INCUBATE),
    (
        "",
        "proto",
        "holds the messages of Paddle v2: gpugraph.v2.Topology.proto() gives a network's",
    ),
    ("", "sysconfig", "finds Paddle's C++ headers: write an operator from fluid.layers instead"),
    ("distributed", "launch_ps", SERVERS),
    ("fluid", "DataFeedDesc", SERVERS),
    ("fluid", "DistMultiTrainer MultiTrainer PipelineTrainer TrainerDesc", SERVERS),
    *((module, "HashName RoundRobin", SERVERS) for module in ("fluid", "fluid.transpiler")),
    ("fluid.transpiler", "collective details geo_sgd_transpiler ps_dispatcher", SERVERS),
    ("fluid.dataset", "BoxPSDataset FileInstantDataset", SERVERS),
    ("fluid", "data_feed_desc device_worker trainer_desc trainer_factory", SERVERS),
    ("fluid.incubate.fleet", "geo_parameter_server parameter_server utils", SERVERS),
    ("fluid.incubate.fleet.base", "fleet_base mode", SERVERS),
    (
        "fluid.incubate.fleet.base.role_maker",
        "GeneralRoleMaker MPIRoleMaker MPISymetricRoleMaker UserDefinedRoleMaker",
        SERVERS,
    ),
    (
        "fluid.incubate.fleet.collective",
        "CollectiveOpBasedOptimizer DistFCConfig HDFS LambConfig LocalFS TrainStatus",
        "is a part of the fleet that gpugraph does not have: use fleet.distributed_optimizer, and "
        "fleet.save_persistables for checkpoints",
    ),
    ("fluid.layers", "layer_function_generator", "writes Paddle's own functions: use LayerHelper"),
    *((module, "ComplexVariable", COMPLEX) for module in ("fluid", "fluid.framework")),
    *(
        (module, "load_op_library", "loads C++ operators built for Paddle: use fluid.layers")
        for module in ("fluid", "fluid.framework")
    ),
    ("fluid.contrib", "quantize slim Compressor QuantizeTranspiler", PASSES),
    (
        "fluid.contrib",
        "decoder BeamSearchDecoder InitState StateCell TrainingDecoder",
        "is an experimental decoder: use layers.dynamic_decode, or While with layers.beam_search",
    ),
    (
        "fluid.dygraph.dygraph_to_static",
        "AstNodeWrapper DygraphToStaticAst LoopTransformer NameVisitor NodeVarType "
        "StaticAnalysisVisitor convert_call convert_function_with_cache convert_to_static",
        "is a part of Paddle's own converter: use ProgramTranslator",
    ),
    (
        "fluid.optimizer",
        "PipelineOptimizer",
        "cuts a program into stages for several devices: use the optimizer that it wraps",
    ),
    ("fluid.framework", "IrGraph IrNode IrOpNode IrVarNode", PASSES),
    ("fluid.core", "Graph", PASSES),
    (
        "fluid.framework",
        "OpProtoHolder",
        "lists Paddle's C++ operators, which gpugraph does not have: ask an Operator for its slots",
    ),
    ("fluid.contrib", "utils", SERVERS),
    *(
        (
            f"fluid.contrib{module}",
            "fused_elemwise_activation match_matrix_tensor multiclass_nms2 rank_attention "
            "search_pyramid_hash sequence_topk_avg_pooling tdm_sampler tree_conv var_conv_2d",
            "is an experimental layer that gpugraph does not have: write it with fluid.layers",
        )
        for module in ("", ".layers", ".layers.nn")
    ),
    ("fluid.contrib.layers", "sparse_embedding", SERVERS),
    (
        "fluid.layers",
        "device",
        "holds only the deprecated get_places: use cpu_places or cuda_places",
    ),
    (
        "fluid.dygraph",
        "load_persistables save_persistables",
        "predates Paddle 1.6: use save_dygraph and load_dygraph; read_weights reads old folders",
    ),
]

REASONS = {
    f"{module}.{name}".lstrip("."): why for module, names, why in _ROWS for name in names.split()
}
