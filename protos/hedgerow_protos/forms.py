"""Conversion between protobuf messages and dicts, as used in JSON bodies, TOML files and Python arguments.

An enum is its name in lower case, without its prefix. A message with a oneof named `kind` is one flat object, whose
`kind` names the variant. A oneof named `device` is the variant's name, or {name: fields}. A number marked JS_STRING
may be a decimal string, and is written as one. An `Array` is a NumPy array, or any array-like.
"""

import functools
import math
import numbers as number_types
import re
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import FieldOptions
from google.protobuf.message import Message

from hedgerow_protos.arrays import ArrayPacker, ArrayUnpacker, to_numeric_array
from hedgerow_protos.errors import SchemaError, suggest_name
from hedgerow_protos.v1.common_pb2 import Array

Fields = dict[str, Any]

ARRAY_TYPE_NAME = "hedgerow.v1.Array"
INTEGER_RANGES = {
    FieldDescriptor.TYPE_UINT32: (0, 2**32 - 1),
    FieldDescriptor.TYPE_UINT64: (0, 2**64 - 1),
    FieldDescriptor.TYPE_INT32: (-(2**31), 2**31 - 1),
}


@functools.cache
def get_enum_values(enum: EnumDescriptor) -> dict[str, int]:
    """Return the enum's numbers by lower-case name, without the prefix and the UNSPECIFIED value."""
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    return {value.name.removeprefix(prefix).lower(): value.number for value in enum.values[1:]}


@functools.cache
def is_decimal_string(field: FieldDescriptor) -> bool:
    """Return whether `field` is a 64-bit integer that is written as a decimal string."""
    return field.GetOptions().jstype == FieldOptions.JS_STRING


@functools.cache
def is_map(field: FieldDescriptor) -> bool:
    """Return whether `field` is a protobuf map."""
    return field.message_type is not None and field.message_type.GetOptions().map_entry


@functools.cache
def get_variants(descriptor: Descriptor) -> dict[str, Descriptor]:
    """Return the message types of the oneof `kind` or `device` by name, or an empty dict if there is neither."""
    oneof = descriptor.oneofs_by_name.get("kind") or descriptor.oneofs_by_name.get("device")
    return {field.name: field.message_type for field in oneof.fields if field.message_type} if oneof else {}


@functools.cache
def get_key_fields(descriptor: Descriptor) -> dict[str, FieldDescriptor]:
    """Return the fields that appear as dict keys, in field-number order: all but `chunk` and the variants."""
    fields = sorted(descriptor.fields, key=lambda field: field.number)
    excluded = {"chunk", *get_variants(descriptor)}
    return {field.name: field for field in fields if field.name not in excluded}


@functools.cache
def is_setting(descriptor: Descriptor) -> bool:
    """Return whether an empty list means "use the default" in this message.

    Such a list is omitted on output, and an empty list of scalars is rejected on input.
    """
    return descriptor.file.name.endswith(("config.proto", "study.proto"))


def to_message[AnyMessage: Message](
    message_type: type[AnyMessage], data: object, packer: ArrayPacker | None = None, name: str = ""
) -> AnyMessage:
    """Build a `message_type` from the dict `data`, in which None is the same as an omitted key.

    Unknown keys and wrong types raise `SchemaError`, with `name` as the prefix of the field path.
    """
    message = message_type()
    _fill_message(message, data, packer or ArrayPacker(streams=False), name)
    return message


class _FieldInfo(NamedTuple):
    """Cached properties of a field, because descriptor access is slow.

    Values of `exact_type` need no validation. `convert` maps a message's value to the dict's. `make_default` returns
    the dict's value for an unset field, and is None if the key is omitted.
    """

    key: str
    descriptor: FieldDescriptor
    is_repeated: bool
    is_message: bool
    exact_type: type | None
    convert: Callable[[Any], Any] | None
    make_default: Callable[[], Any] | None

    @classmethod
    def from_descriptor(cls, field: FieldDescriptor) -> _FieldInfo:
        convert: Callable[[Any], Any] | None = str if is_decimal_string(field) else None
        if field.enum_type is not None:
            names = {number: text for text, number in get_enum_values(field.enum_type).items()}
            convert = lambda number: names.get(number, "unspecified")  # noqa: E731
        make_default: Callable[[], Any] | None = None
        if field.is_repeated:
            make_default = None if is_setting(field.containing_type) else dict if is_map(field) else list
        elif not field.has_presence:
            make_default = lambda: convert(field.default_value) if convert else field.default_value  # noqa: E731
        exact_type = {field.TYPE_DOUBLE: float, field.TYPE_BOOL: bool}.get(field.type)
        is_message = field.message_type is not None
        return cls(field.name, field, field.is_repeated, is_message, exact_type, convert, make_default)


@functools.cache
def _get_fields(descriptor: Descriptor) -> dict[str, _FieldInfo]:
    return {key: _FieldInfo.from_descriptor(field) for key, field in get_key_fields(descriptor).items()}


def to_dict(
    message: Message, unpacker: ArrayUnpacker | None = None, name: str = "", only: Container[str] | None = None
) -> Any:
    """Convert `message` to a dict, or an `Array` to a NumPy array.

    `name` is the prefix of field paths in errors. If `only` is given, other fields are skipped.
    """
    descriptor, unpacker, result = message.DESCRIPTOR, unpacker or ArrayUnpacker(), {}
    if isinstance(message, Array):
        return unpacker.unpack(name, message)
    if get_variants(descriptor):
        is_device = "device" in descriptor.oneofs_by_name
        if variant := message.WhichOneof("device" if is_device else "kind"):
            fields = to_dict(getattr(message, variant), unpacker, name)
            if is_device:
                return {variant: fields} if get_variants(descriptor)[variant].fields else variant
            result = {"kind": variant, **fields}
    set_fields, prefix = dict(message.ListFields()), f"{name}." if name else ""
    for key, field, is_repeated, is_message, _, convert, make_default in _get_fields(descriptor).values():
        if only is not None and key not in only:
            continue
        if (value := set_fields.get(field)) is None:
            if make_default:
                result[key] = make_default()
        elif not is_repeated and is_message:
            result[key] = to_dict(value, unpacker, prefix + key)
        elif not is_repeated:
            result[key] = convert(value) if convert else value
        elif not is_message:
            result[key] = [*map(convert, value)] if convert else value[:]
        elif is_map(field):
            result[key] = dict(sorted(value.items()))
        else:
            result[key] = [to_dict(item, unpacker, f"{prefix}{key}[{index}]") for index, item in enumerate(value)]
    return result


def _fill_message(message: Message, data: Any, packer: ArrayPacker, name: str) -> None:
    message.SetInParent()
    if isinstance(message, Array):
        packer.pack(to_numeric_array(name, data), message)
        return
    choices = get_variants(descriptor := message.DESCRIPTOR)
    if choices and "device" in descriptor.oneofs_by_name:
        is_tagged = isinstance(data, Mapping) and len(data) == 1
        variant, fields = next(iter(data.items())) if is_tagged else (data, dict[str, Any]())
        _fill_message(getattr(message, _parse_choice(name, variant, choices)), fields, packer, f"{name}.{variant}")
        return
    if not isinstance(data, dict | Mapping):
        raise _make_type_error(name, "an object", data)
    prefix, targets = f"{name}." if name else "", [(message, valid_keys := _get_fields(descriptor))]
    if choices:
        if data.get("kind") is None:
            raise SchemaError(f"{prefix}kind", f"missing field; {suggest_name('', choices)}")
        (variant_message := getattr(message, _parse_choice(f"{prefix}kind", data["kind"], choices))).SetInParent()
        targets.append((variant_message, _get_fields(variant_message.DESCRIPTOR)))
        valid_keys = {**valid_keys, "kind": None, **targets[1][1]}  # type: ignore[dict-item]
    for key in data:
        if key not in valid_keys:
            raise SchemaError(f"{prefix}{key!s:.100}", f"unknown field; {suggest_name(key, valid_keys)}")
    for target, fields in targets:
        for key, field in fields.items():
            if (value := data.get(key)) is None:
                continue
            if field.is_repeated:
                _fill_repeated(getattr(target, key), field, value, packer, prefix + key)
            elif field.is_message:
                _fill_message(getattr(target, key), value, packer, prefix + key)
            else:
                if type(value) is not field.exact_type:
                    value = _parse_scalar(field.descriptor, value, prefix + key)
                setattr(target, key, value)


def _fill_repeated(container: Any, field: _FieldInfo, value: Any, packer: ArrayPacker, name: str) -> None:
    if (entry := field.descriptor.message_type) and is_map(field.descriptor):
        if not isinstance(value, Mapping):
            raise _make_type_error(name, "an object", value)
        key_field, value_field = entry.fields
        for key, item in value.items():
            container[_parse_scalar(key_field, key, name)] = _parse_scalar(value_field, item, f"{name}.{key}")
        return
    if field.key == "correlation" and isinstance(value, number_types.Real):
        value = [value]
    if not isinstance(value, list | tuple) and np.ndim(value) == 0:
        raise _make_type_error(name, "a list", value)
    if len(value) == 0 and not field.is_message and field.make_default is None:
        raise SchemaError(name, "must not be empty; leave it out for the default")
    if field.exact_type is float:
        container.extend(value if set(map(type, value)) == {float} else to_numeric_array(name, value).ravel().tolist())
    elif not field.is_message:
        for index, item in enumerate(value):
            container.append(_parse_scalar(field.descriptor, item, f"{name}[{index}]"))
    else:
        for index, item in enumerate(value):
            _fill_message(container.add(), item, packer, f"{name}[{index}]")


def _parse_scalar(field: FieldDescriptor, value: Any, name: str) -> Any:
    if field.enum_type is not None:
        return get_enum_values(field.enum_type)[_parse_choice(name, value, get_enum_values(field.enum_type))]
    if field.type == field.TYPE_STRING:
        if not isinstance(value, str) or not (value.isascii() or not re.search("[\ud800-\udfff]", value)):
            raise _make_type_error(name, "text", value)
        return value
    is_bool = isinstance(value, bool | np.bool_)
    if field.type == field.TYPE_BOOL:
        if not is_bool:
            raise _make_type_error(name, "true or false", value)
        return bool(value)
    if field.type == field.TYPE_DOUBLE:
        if is_bool or not isinstance(value, float | number_types.Real):
            raise _make_type_error(name, "a number", value)
        return math.inf if isinstance(value, int) and abs(value) > 2**1023 else float(value)
    if isinstance(value, str) and is_decimal_string(field) and re.fullmatch("[0-9]{1,20}", value):
        value = int(value)
    low, high = INTEGER_RANGES[field.type]
    if is_bool or not isinstance(value, int | np.integer) or not low <= value <= high:
        raise _make_type_error(name, f"a whole number from {low} to {high}", value)
    return int(value)


def _parse_choice(name: str, value: object, choices: Mapping[str, object]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SchemaError(name, f"unknown variant {value!r:.100}; {suggest_name(value, choices)}")
    return value


def _make_type_error(name: str, expected: str, value: object) -> SchemaError:
    return SchemaError(name, f"invalid type: expected {expected}, not {value!r:.60}")
