"""The OpenAPI document, generated from the operations and the protobuf schema."""

import functools
from importlib import metadata

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from hedgerow_gateway.operations import BACKEND, OPERATIONS, Operation
from hedgerow_protos import checkpoint_json, forms, transport
from hedgerow_protos.forms import Fields
from hedgerow_protos.v1 import config_pb2, service_pb2, study_pb2

_STRING = {"type": "string"}
_BOOLEAN = {"type": "boolean"}
_NUMBER = {"type": "number"}
_COUNT = {"type": "integer", "minimum": 0}
_ERRORS = {
    "400": "The request is rejected; nothing changed",
    "401": "The token is missing or wrong",
    "403": "Sent by a web page of another origin, or with a token for inference only",
    "404": "No such model",
    "413": "The body is too large",
    "503": "The worker cannot be reached; a retry is safe",
    "507": "The state directory cannot be written; nothing changed",
}


def _make_list(items: Fields) -> Fields:
    return {"type": "array", "items": items}


def _make_object(properties: Fields, required: list[str] | None = None, is_closed: bool = True) -> Fields:
    """Return an object schema. A key that is not in `required` may be null, which is the same as omitting it."""
    nullable = {
        name: schema if name in (required or ()) else {"anyOf": [schema, {"type": "null"}]}
        for name, schema in properties.items()
    }
    return {"type": "object", "properties": nullable, "required": required or [], "additionalProperties": not is_closed}


class _SchemaBuilder:
    """Builds JSON schemas from message descriptors, and collects the referenced ones in `components`."""

    def __init__(self) -> None:
        self.components: Fields = {}

    def get_reference(self, message: Descriptor) -> Fields:
        name = message.full_name.removeprefix("hedgerow.v1.")
        if name not in self.components:
            self.components[name] = self._describe_message(message)
        return {"$ref": f"#/components/schemas/{name}"}

    def describe_fields(self, message: Descriptor, *hidden: str) -> Fields:
        fields = forms.get_key_fields(message)
        return {name: self._describe_field(field) for name, field in fields.items() if name not in hidden}

    def _describe_message(self, message: Descriptor) -> Fields:
        if message.full_name == forms.ARRAY_TYPE_NAME:
            description = "Numbers in row-major order. A request may nest them."
            return _make_list({"type": ["number", "array"]}) | {"description": description}
        variants = {name: self.describe_fields(variant) for name, variant in forms.get_variants(message).items()}
        if "device" in message.oneofs_by_name:
            tagged = [_make_object({name: _make_object(fields)}, [name]) for name, fields in variants.items()]
            return {"anyOf": [{"enum": list(variants)}, *tagged]}
        if not variants:
            return _make_object(self.describe_fields(message))
        # An objective without a parameter ignores extra keys.
        is_objective = message is config_pb2.Objective.DESCRIPTOR
        shapes = []
        for name, fields in variants.items():
            properties = {"kind": {"const": name}} | fields | self.describe_fields(message)
            shapes.append(_make_object(properties, ["kind"], is_closed=bool(fields) or not is_objective))
        return {"oneOf": shapes}

    def _describe_field(self, field: FieldDescriptor) -> Fields:
        if forms.is_map(field):
            return {"type": "object", "additionalProperties": _NUMBER}
        if field.message_type is not None:
            schema = self.get_reference(field.message_type)
        elif field.enum_type is not None:
            schema = {"enum": list(forms.get_enum_values(field.enum_type))}
        elif field.type in forms.INTEGER_RANGES:
            schema = dict(zip(("minimum", "maximum"), forms.INTEGER_RANGES[field.type], strict=True), type="integer")
            if forms.is_decimal_string(field):
                schema = {"anyOf": [schema, {"type": "string", "pattern": "^[0-9]{1,20}$"}]}
        else:
            schema = {field.TYPE_STRING: _STRING, field.TYPE_BOOL: _BOOLEAN, field.TYPE_DOUBLE: _NUMBER}[field.type]
        if field.is_repeated and field.type == field.TYPE_DOUBLE:
            schema = {"type": ["number", "array"]}
            return {"anyOf": [_NUMBER, _make_list(schema)]} if field.name == "correlation" else _make_list(schema)
        return _make_list(schema) if field.is_repeated else schema

    def describe_checkpoint(self) -> Fields:
        arrays = dict.fromkeys(("values", "first_moment", "second_moment"), _make_list(_NUMBER))
        tensor = {"shape": _make_list(_COUNT), **arrays, "adam_step": _COUNT}
        policy = {
            "schema": {"const": checkpoint_json.POLICY_SCHEMA},
            "config": self.get_reference(config_pb2.PolicyConfig.DESCRIPTOR),
            "precision": {"enum": ["f64", "f32"]},
            "updates": _COUNT,
            "parameters": _make_list(_make_object(tensor | {"name": _STRING}, list(tensor))),
            "batch_norm": _make_list({"type": "object"}),
        }
        partitions = _make_list(self.get_reference(service_pb2.Partition.DESCRIPTOR))
        scenario = self.get_reference(study_pb2.Scenario.DESCRIPTOR)
        schema = self.get_reference(service_pb2.FeatureSchema.DESCRIPTOR)
        source = _make_object({"scenario": scenario, "seed": _COUNT, "feature_schema": schema}, ["scenario", "seed"])
        return {
            "schema": {"const": checkpoint_json.SCHEMA},
            "config": self.get_reference(config_pb2.Config.DESCRIPTOR),
            "policy": _make_object(policy, list(policy)),
            "datasets": {"type": "object", "additionalProperties": partitions},
            "scenarios": {"type": "object", "additionalProperties": source},
        }

    def describe_request(self, operation: Operation) -> Fields:
        if operation.name in ("status", "checkpoint"):
            return _make_object({}, is_closed=False)
        hidden = (*operation.hidden_fields, *["model_id"] * ("{model_id}" in operation.route))
        properties = self.describe_fields(transport.SERVICE.methods_by_name[operation.rpc].input_type, *hidden)
        if operation.name == "create":
            required = ["schema", "config", "policy", "datasets"]
            checkpoint = _make_object(self.describe_checkpoint() | {"ok": {}}, required)
            properties |= {"backend": {"const": BACKEND}, "checkpoint": checkpoint}
        return _make_object(properties | ({"report": _BOOLEAN} if operation.name == "evaluate" else {}))

    def describe_reply(self, operation: Operation) -> Fields:
        message = transport.SERVICE.methods_by_name[operation.rpc].output_type
        if operation.reply_field:
            message = message.fields_by_name[operation.reply_field].message_type or message
        config = self.describe_fields(config_pb2.Config.DESCRIPTOR)
        status = self.describe_fields(service_pb2.ModelStatus.DESCRIPTOR, "fused")
        status |= {name: config[name] for name in ("policy_engine", "target", "precision")}
        status |= {"schema": _STRING, "backend": _STRING, "fusion_compiled": _BOOLEAN, "fusion_active": _BOOLEAN}
        kinds = ("resident", "estimated_working")
        sizes = {f"{kind}_{memory}_bytes": _COUNT for kind in kinds for memory in ("compute", "host")}
        lists = dict.fromkeys(("operations", "added_operations", "engines", "devices"), _make_list(_STRING))
        backends = _make_list(_make_object({"name": _STRING, "protocol": _STRING}))
        overrides = {
            "health": {"service": _STRING, "ts": _NUMBER},
            "backends": lists | {"backends": backends, "max_models": _COUNT, "max_message_bytes": _COUNT},
            **dict.fromkeys(("create", "get", "status"), status),
            "checkpoint": self.describe_checkpoint(),
            "report": {"report_html": _STRING},
            "upload": self.describe_fields(service_pb2.ResidentBatch.DESCRIPTOR, "resident_bytes") | sizes,
        }
        properties = overrides.get(operation.name) or self.describe_fields(message)
        if operation.name == "evaluate":
            description = "One list of paths times instruments for each date."
            holdings = _make_list(_make_list(_NUMBER)) | {"description": description}
            properties |= {"holdings": holdings, "pnl_reference": _STRING, "report_html": _STRING}
        return _make_object({"ok": {"const": True}} | properties, ["ok"])


@functools.cache
def build_document() -> Fields:
    """Return the OpenAPI 3.1 document of all `OPERATIONS`."""

    def wrap_json(schema: Fields) -> Fields:
        return {"content": {"application/json": {"schema": schema}}}

    builder, paths = _SchemaBuilder(), {}  # type: ignore[var-annotated]
    error = {"ok": {"const": False}, "error": _STRING, "current_version": _COUNT, "retry_safe": _BOOLEAN}
    builder.components["Error"] = _make_object(error, ["ok", "error"])
    error_content = wrap_json({"$ref": "#/components/schemas/Error"})
    errors = {status: {"description": text} | error_content for status, text in _ERRORS.items()}
    id_schema = _STRING | {"pattern": "^[A-Za-z0-9_-]{1,64}$"}
    model_id = {"name": "model_id", "in": "path", "required": True, "schema": id_schema}
    for operation in OPERATIONS:
        entry = {
            "operationId": operation.name,
            "summary": operation.summary,
            "description": f"The fields are described with the RPC {operation.rpc} in service.proto.",
            "parameters": [model_id] * ("{model_id}" in operation.route),
            "responses": {"200": {"description": "OK"} | wrap_json(builder.describe_reply(operation))} | errors,
        }
        if operation.method == "POST":
            entry["requestBody"] = wrap_json({"anyOf": [builder.describe_request(operation), {"type": "null"}]})
        paths.setdefault(operation.route, {})[operation.method.lower()] = entry
    info = {"title": "Hedgerow", "version": metadata.version("hedgerow")}
    components = {"schemas": builder.components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": components, "security": [{}, {"token": []}]}
