"""The files that a graph reads: where it names them, where they are now, and that TensorFlow opens only local ones."""

from __future__ import annotations

import glob
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ferry_core.errors import UserError
from ferry_graph.analysis.queues import is_queue
from ferry_graph.editing import attribute
from ferry_graph.graph import Graph, Node, Nodes, node_name
from ferry_graph.protos import STRING

# The ops that take paths, by the input that has them.
_READERS = {
    0: r"ReadFile|(Experimental)?(MatchingFiles|(TFRecord|TextLine|FixedLengthRecord|CSV|SequenceFile)Dataset)"
    r"(V2|Dataset)?|Restore(V2|Slice)?|LoadAndRemapMatrix|GenerateVocabRemapping",
    1: r"InitializeTableFromTextFile(V2)?|GenerateVocabRemapping",
}
_KEEPS_TEXT = re.compile(
    r"Identity|Reshape|Pack|ConcatV2|RandomShuffle|MatchingFiles"
    r"|(TensorSlice|Tensor|Repeat|Shuffle|ShuffleAndRepeat|Shard|Prefetch|Take|Skip|Cache)Dataset(V2)?"
)
_SCHEME = r"^([a-zA-Z][0-9a-zA-Z.+-]*)://"  # TensorFlow has clients for gs, s3, hdfs and http


def _path_inputs(graph: Graph, node: Any) -> list[int]:
    """`node` is a Node or a NodeDef. The readers of queue runners take their paths from a queue."""
    if node.op.startswith("QueueEnqueue") and node.name in graph.nodes:
        queue = graph.origin(graph.nodes[node.name].inputs[0])
        readers = (each for each in graph.nodes.values() if each.op.startswith("ReaderRead"))
        return [1] if any(graph.origin(each.inputs[1]) == queue for each in readers) else []
    return [index for index, pattern in _READERS.items() if re.fullmatch(pattern, node.op)]


def constants(graph: Graph) -> list[Node]:
    """The Consts whose strings reach a reader as they are."""
    found = _reaching_readers(graph, graph.nodes, ())
    return list(dict.fromkeys(node for node in found if node.op == "Const" and node.attrs["dtype"] == STRING))


def computes_any(graph: Graph) -> bool:
    """Whether a path is computed, fed or read from a file, so that `constants` lacks it."""
    return any(node.op != "Const" for node in _reaching_readers(graph, graph.nodes, ()))


def opened_together(graph: Graph) -> list[str]:
    """The paths that some reader is handed at once. The others reach theirs one by one, as a dataset's elements."""
    found = (
        source
        for scope in (graph.nodes, *(function.nodes for function in graph.functions.values()))
        for node in scope.values()
        if node.op != "ReadFile" and "MatchingFiles" not in node.op
        for source in _sources(scope, [node.inputs[index] for index in _path_inputs(graph, node)])
    )
    return named_by(node for node in found if node.op == "Const" and node.attrs["dtype"] == STRING)


def named_by(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(os.fsdecode(path) for node in nodes for path in node.attrs["value"].flat))


def _reaching_readers(graph: Graph, scope: Nodes, callers: tuple[str, ...]) -> Iterator[Node]:
    for node in scope.values():
        tensors = [node.inputs[index] for index in _path_inputs(graph, node)]
        for name in set(node.attrs.functions()) & graph.functions.keys() - set(callers):
            function = graph.functions[name]
            for source in _reaching_readers(graph, function.nodes, (*callers, name)):
                if "Dataset" in node.op and function.parameters[:1] == (f"{source.name}:0",):
                    tensors += node.inputs[:1]
                else:
                    yield source
        yield from _sources(scope, tensors)


def _sources(scope: Nodes, tensors: list[str]) -> Iterator[Node]:
    for tensor in tensors:
        source = scope[node_name(tensor)]
        if _KEEPS_TEXT.fullmatch(source.op):
            tensors += source.inputs if source.op in ("Pack", "ConcatV2") else source.inputs[:1]
        else:
            yield source


def moved(path: str, moves: Mapping[str, str]) -> str:
    """OLD stands for a whole file or folder, and the longest that fits wins."""
    for old in sorted(moves, key=len, reverse=True):
        if f"{slashed(path)}/".startswith(f"{slashed(old)}/"):
            return moves[old] + slashed(path[len(old) :])
    return path


def slashed(path: str) -> str:
    """A graph from Windows may part folders either way."""
    return path.replace("\\", "/")


def folder_of(path: str) -> str:
    """As the graph spells it; for a bare name, that name."""
    return path[: slashed(path).rfind("/")] if "/" in slashed(path) else path


def check_exists(graph: Graph, given: str, path: str) -> None:
    """The graph calls it `given`."""
    if os.path.exists(path) or glob.glob(path):
        return
    name = slashed(given).rpartition("/")[2]
    folder = given.removesuffix(name)[:-1]
    places = [
        base / part for base in graph.path.absolute().parents[:2] for part in (Path(slashed(folder)).name, "")
    ]
    near = next((place for place in places if glob.glob(f"{glob.escape(str(place))}/{name}")), None)
    word = f"--data={folder}={near or 'NEW'}" if folder else f"--data={name}={near / name if near else 'NEW'}"
    hint = f"{'try' if near else 'say where it is now with'} {shlex.quote(word)}"
    raise UserError(f"reads {path}, which is not there", graph.path, hint=hint)


def is_remote(path: str) -> bool:
    return bool(re.match(_SCHEME, path))


def _reads_known_queue(graph: Graph, reader: str, is_in_function: bool) -> bool:
    return not is_in_function and is_queue(graph.node(graph.origin(graph.nodes[reader].inputs[1])))


def guarded(graph: Graph, definition: Any, moves: Mapping[str, str] | None = None) -> Any:
    """Put ops before each reader of a GraphDef. They apply `moves` to the paths that the graph computes, or reads from
    a file, and turn any address that is left into a local path that does not exist.
    """
    # The first rule, for a graph from Windows, applies throughout a path. The others are anchored at its start.
    rules = [(r"\\", "/")] if any("\\" in old or re.match(r"\w:", old) for old in moves or ()) else []
    for old, new in sorted((moves or {}).items(), key=lambda move: -len(move[0])):
        # A path that has moved already stays.
        either = "|".join(
            re.sub(r"[^\w\x80-\U0010ffff]", r"\\\g<0>", each)
            for each in sorted((slashed(old), new), key=len)[::-1]
        )
        rules.append((f"^(?:{either})(/|$)", new.replace("\\", r"\\") + r"\1"))
    rules += [("^file://", ""), (_SCHEME, r"/dev/null/\1:/")]
    bodies = [(function.node_def, ":output:0") for function in definition.library.function]
    for nodes, output in [(definition.node, ""), *bodies]:
        for node in list(nodes):
            for key in ("memory_region_name", "file_pattern", "vocab_file", "filename"):
                if key in node.attr and is_remote(path := node.attr[key].s.decode(errors="replace")):
                    raise UserError(
                        f"reads {path} in {node.name}, and ferry cannot redirect that", graph.path
                    )
            if node.op.startswith("ReaderRead") and not _reads_known_queue(graph, node.name, bool(output)):
                raise UserError(f"reads files in {node.name}, and ferry cannot tell which", graph.path)
            for index in _path_inputs(graph, node):
                for number, (pattern, rewrite) in enumerate(rules):
                    name = f"{node.name}/ferry_path_{index}_{number}"
                    rule = nodes.add(name=name, op="StaticRegexReplace", input=[node.input[index]])
                    for key, value in (
                        ("pattern", pattern),
                        ("rewrite", rewrite),
                        ("replace_global", pattern[0] != "^"),
                    ):
                        rule.attr[key].CopyFrom(attribute(value))
                    node.input[index] = name + output
    return definition
