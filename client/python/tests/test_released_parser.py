"""Clients of release 0.1.0 must be able to read all that today's server can send them.

They parse four messages by hand, and that parser breaks on fixed-width fields and on a chunk's fields from 16 on.
The two functions below are a copy of it, and must stay as they are.
"""

import pytest
from google.protobuf.descriptor import FieldDescriptor

from optstate.v1 import service_pb2, state_pb2, step_pb2


def read_varint(data, at):
    value = shift = 0
    while (byte := data[at]) > 0x7F:
        value |= (byte & 0x7F) << shift
        shift += 7
        at += 1
    return value | byte << shift, at + 1


def released_split(message, key):
    view, values, rest, at = memoryview(message), [], [], 0
    while (start := at) < len(view):
        found, at = read_varint(view, at)
        value, at = read_varint(view, at)
        end = at + value if found & 7 == 2 else at
        if found == key:
            values.append(view[at:end])
        else:
            rest.append(view[start:end])
        at = end
    return values, b"".join(rest)


def released_chunk_fields(chunk):
    fields, at = {}, 0
    while at < len(chunk):
        field = chunk[at]
        value, at = read_varint(chunk, at + 1)
        if field & 7 == 2:
            fields[field] = chunk[at : at + value]
            at += value
        else:
            fields[field] = value
    return fields


SAMPLES = {
    FieldDescriptor.CPPTYPE_BOOL: True,
    FieldDescriptor.CPPTYPE_DOUBLE: -0.1,
    FieldDescriptor.CPPTYPE_ENUM: 1,
    FieldDescriptor.CPPTYPE_FLOAT: -0.1,
}


def sample(field):
    if field.cpp_type == field.CPPTYPE_STRING:
        return b"\xff" * 200 if field.type == field.TYPE_BYTES else "é" * 100
    return SAMPLES.get(field.cpp_type, 2**31 - 1)


def with_field(kind, field):
    """Returns a message that has just this field."""
    message = kind()
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        key, entry = field.message_type.fields
        value[sample(key)].SetInParent() if entry.message_type else value.update({sample(key): sample(entry)})
    elif field.message_type:
        value.add() if hasattr(value, "add") else value.SetInParent()
    elif hasattr(value, "append"):
        value.append(sample(field))
    else:
        setattr(message, field.name, sample(field))
    return message


def fields_of(*kinds):
    return [pytest.param(kind, f, id=f.full_name) for kind in kinds for f in kind.DESCRIPTOR.fields]


FRAMES = (step_pb2.StepResponse, service_pb2.DownloadStateResponse, state_pb2.State, service_pb2.ExportResponse)


@pytest.mark.parametrize(("kind", "field"), fields_of(*FRAMES))
def test_it_steps_over_every_field(kind, field):
    encoded = with_field(kind, field).SerializeToString()
    marker = b"\xfa\x7f\x03end"  # Field 2047, which is found only if the parser has kept its place.
    assert released_split(encoded + marker + encoded, 2047 << 3 | 2) == ([b"end"], encoded * 2)


@pytest.mark.parametrize(("kind", "field"), fields_of(state_pb2.Chunk))
def test_it_reads_every_field_of_a_chunk_as_that_field(kind, field):
    keys = released_chunk_fields(memoryview(with_field(kind, field).SerializeToString()))
    assert [(key >> 3, key & 7 in (0, 2)) for key in keys] == [(field.number, True)]
    assert field.number < 16
