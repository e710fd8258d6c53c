"""Parses an ONNX file without its large weights, so that those can be read straight into their arrays.

Protobuf would hold them three times on the way: as the file's bytes, in the message, and as a field's value.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError, Message

from fastops._disk.source import Source

SMALLEST_LEFT_OUT = 64 << 10  # bytes of a tensor's message
GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9  # the numbers of the fields that lead from a model to its weights
VARINT, DELIMITED, FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # wire types


class Field(NamedTuple):
    number: int | None  # only if it is delimited
    start: int
    payload: range


def parse(file: Source) -> tuple[onnx.ModelProto, dict[int, range]]:
    """The model and, by their places among the initializers, where in the file the raw data lie that it lacks."""
    model, left_out = onnx.ModelProto(), dict[int, range]()
    for graph in _merging(file, range(os.fstat(file.fileno()).st_size), model, GRAPH):
        for tensor in _merging(file, graph, model.graph, INITIALIZER):
            for data in _merging(file, tensor, model.graph.initializer.add(), RAW_DATA, 0):
                left_out[len(model.graph.initializer) - 1] = data
    return model, left_out


def _merging(
    file: Source, span: range, message: Message, number: int, least: int = SMALLEST_LEFT_OUT
) -> Iterator[range]:
    """Merges the fields in the span into the message, in order. Large ones with that number are given instead."""
    merged = span.start
    for field in _fields(file, span):
        if field.number == number and len(field.payload) >= least:
            _merge(file, range(merged, field.start), message)
            yield field.payload
            merged = field.payload.stop
    _merge(file, range(merged, span.stop), message)


def _merge(file: Source, span: range, message: Message) -> None:
    message.MergeFromString(file.bytes_at(span.start, len(span)))


def _fields(file: Source, span: range) -> Iterator[Field]:
    start = span.start
    while start < span.stop:
        head = iter(file.bytes_at(start, 20))
        tag, length = _varint(head)
        number, kind, first = tag >> 3, tag & 7, start + length
        if kind in FIXED_BYTES:
            size = FIXED_BYTES[kind]
        elif kind in (VARINT, DELIMITED):
            value, length = _varint(head)
            first, size = first + length, value if kind == DELIMITED else 0
        else:
            raise DecodeError(f"byte {start:,} starts no field")
        if first + size > span.stop:
            raise DecodeError(f"the field at byte {start:,} goes past the end")
        yield Field(number if kind == DELIMITED else None, start, range(first, first + size))
        start = first + size


def _varint(data: Iterator[int]) -> tuple[int, int]:
    """Its value and its length."""
    value = 0
    for place, byte in enumerate(data):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, place + 1
    raise DecodeError("a number has no end")
