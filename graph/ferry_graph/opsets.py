"""What must be known about TensorFlow's ops before any is run."""

from __future__ import annotations

import re

VARIABLES = {"Variable", "VariableV2", "VarHandleOp"}
PLACEHOLDERS = {"Placeholder", "PlaceholderV2"}
INFEEDS = {"InfeedDequeue", "InfeedDequeueTuple"}
# Where data leaves the host's pipeline. The engine is fed their outputs, and never looks above them.
SOURCES = {
    *PLACEHOLDERS,
    *INFEEDS,
    *("IteratorGetNext", "IteratorGetNextSync", "MultiDeviceIteratorGetNextFromShard", "Unstage"),
    *(f"QueueDequeue{kind}{version}" for kind in ("", "Many", "UpTo") for version in ("", "V2")),
    *("ParseExample", "ParseSingleExample", "ParseSequenceExample", "ParseSingleSequenceExample"),
    *("DecodeRaw", "DecodeCSV", "DecodeJpeg", "DecodePng", "StringToNumber", "SparseCross"),
    *("StringToHashBucket", "StringToHashBucketFast", "StringToHashBucketStrong"),
    *("LookupTableFind", "LookupTableFindV2"),
}
# What those ops are called where they take a tensor of the model, and so are no input.
INNER_SOURCES = {f"{op} in the model": op for op in SOURCES}

# Ops that only report. They are passed over, and so are all their inputs but the first so many.
REPORTERS = {
    "Assert": 1,
    "Print": 1,
    "PrintV2": 0,
    "OutfeedEnqueue": 0,
    "OutfeedEnqueueTuple": 0,
    "FlushSummaryWriter": 0,
    **{
        f"Write{kind}Summary": 0
        for kind in ("", "Scalar", "Histogram", "Image", "Audio", "Graph", "RawProto")
    },
}

_FORBIDDEN = {
    "calls Python": r".*PyFunc.*|GeneratorDataset",
    "writes files": r"WriteFile|Save(V2|Slices)?|MergeV2Checkpoints|.*DatasetToTFRecord|.*SnapshotDataset.*"
    r"|CacheDataset.*|CreateSummary.*|ImportEvent|.*SqlDataset|.*LMDB.*|Debug(Identity|Nan|Numeric).*|Copy(Host)?",
    "opens connections": r"(Try)?Rpc|Remote.*|_?(Host|Xla)?(Send|Recv)|Collective(Reduce|Gather|Bcast.*)"
    r"|.*(Kafka|Kinesis|Bigtable|BigQuery|Ignite|Gcs).*|WorkerHeartbeat",
    "starts or ends a process": r"Abort|(De|En)code(Audio|Video).*",
}

# A function's nodes name an output by its argument. Here are the ops that have several, in order.
_OUTPUTS = {
    r"(Ref)?Switch": "output_false output_true",
    r"(Ref)?Merge": "output value_index",
    r"BroadcastGradientArgs": "r0 r1",
    r"(Sparse)?SoftmaxCrossEntropyWithLogits": "loss backprop",
    r"FusedBatchNorm(V.)?": "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3",
    r"FusedBatchNormGrad(V2)?": "x_backprop scale_backprop offset_backprop reserve_space_3 reserve_space_4",
    r"FusedBatchNormGradV3": "x_backprop scale_backprop offset_backprop reserve_space_4 reserve_space_5",
    r"TopK(V2)?": "values indices",
    r"Unique.*": "y idx count",
    r"ListDiff": "out idx",
    r"MaxPoolWithArgmax": "output argmax",
    r"NonMaxSuppressionV4": "selected_indices valid_outputs",
    r"NonMaxSuppressionV5": "selected_indices selected_scores valid_outputs",
    r"CombinedNonMaxSuppression": "nmsed_boxes nmsed_scores nmsed_classes valid_detections",
    r"TensorArrayV3": "handle flow",
    r"TensorArrayGrad(V3|WithShape)": "grad_handle flow_out",
    r"TensorArrayConcat(V.)?": "value lengths",
    r"TensorListConcat(V2)?": "tensor lengths",
    r"TensorListPopBack": "output_handle tensor",
    r"LSTMBlockCell|BlockLSTM(V2)?": "i cs f o ci co h",
    r"LSTMBlockCellGrad": "cs_prev_grad dicfo wci_grad wcf_grad wco_grad",
    r"BlockLSTMGrad(V2)?": "x_grad cs_prev_grad h_prev_grad w_grad wci_grad wcf_grad wco_grad b_grad",
    r"GRUBlockCell": "r u c h",
    r"GRUBlockCellGrad": "d_x d_h_prev d_c_bar d_r_bar_u_bar",
    r"CudnnRNN(V.)?": "output output_h output_c reserve_space host_reserved",
    r"CudnnRNNBackprop(V.)?": "input_backprop input_h_backprop input_c_backprop params_backprop",
    r"CTCGreedyDecoder": "decoded_indices decoded_values decoded_shape log_probability",
    r"BatchNormWithGlobalNormalizationGrad": "dx dm dv db dg",
    r"CudnnRNNParamsToCanonical(V2)?": "weights biases",
    r"CTCLoss": "loss gradient",
    r".*CandidateSampler": "sampled_candidates true_expected_count sampled_expected_count",
    r"ComputeAccidentalHits": "indices ids weights",
    r".*SetOperation": "result_indices result_values result_shape",
    r"SparseFillEmptyRows": "output_indices output_values empty_row_indicator reverse_index_map",
    r"SparseFillEmptyRowsGrad": "d_values d_default_value",
    r"Sparse(Reshape)": "output_indices output_shape",
    r"Sparse(Reorder|Concat|Slice)": "output_indices output_values output_shape",
    r"SparseAdd": "sum_indices sum_values sum_shape",
    r"SparseAddGrad": "a_val_grad b_val_grad",
    r"FakeQuantWithMinMaxVars.*Gradient": "backprops_wrt_input backprop_wrt_min backprop_wrt_max",
    r"Svd": "s u v",
    r"Qr": "q r",
    r"Lu": "lu p",
    r"SelfAdjointEigV2": "e v",
    r"LogMatrixDeterminant": "sign log_abs_determinant",
}

_WRITES = re.compile(
    r"Assign(Add|Sub)?(VariableOp)?|(Resource)?(Sparse)?Apply[A-Z].*|(Resource)?(CountUpTo|StridedSliceAssign)"
    r"|(Resource)?Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max)"
    r"|Stateful(Uniform(Int|FullInt)?|StandardNormalV2|TruncatedNormal|RandomBinomial)|RngSkip"
)

_RANDOM = re.compile(
    r"Random(?!.*(Grad|Queue|Dataset)).*|.*(?<!Stateless)(?<!Stateful)TruncatedNormal|Multinomial|(?!All).*CandidateSampler"
    r"|SampleDistortedBoundingBox.*"
)


def is_random(op: str) -> bool:
    return bool(_RANDOM.fullmatch(op))


def writes(op: str) -> bool:
    """Whether the op changes the variable that is its first input."""
    return bool(_WRITES.fullmatch(op))


def fills_table(op: str) -> bool:
    return op.startswith(("InitializeTable", "LookupTableImport"))


def why_forbidden(op: str) -> str | None:
    return next((why for why, pattern in _FORBIDDEN.items() if re.fullmatch(pattern, op)), None)


def output_names(op: str) -> list[str]:
    """Empty for an op with one output, or one list of them."""
    return next((names.split() for pattern, names in _OUTPUTS.items() if re.fullmatch(pattern, op)), [])
