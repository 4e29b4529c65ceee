// A client for Hedgerow's gRPC API. Requests and replies have the fields of the .proto files; in a request an
// array is {shape, numbers}, and in a reply it has `numbers` added.
import { isIP } from "node:net";
import { checkServerIdentity } from "node:tls";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const CHUNK_BYTES = 1 << 20;
const ARRAY_TYPES = { DTYPE_FLOAT64: Float64Array, DTYPE_FLOAT32: Float32Array, DTYPE_INT64: BigInt64Array };

const definitions = protoLoader.loadSync("hedgerow/v1/service.proto", {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  keepCase: true,
  longs: String,
  enums: String,
});
const { HedgerowService } = grpc.loadPackageDefinition(definitions).hedgerow.v1;

export class Hedgerow {
  // `tls` is true to trust the default certificate authorities, or a Buffer with the PEM of the CA to trust.
  constructor(address, { token = process.env.HEDGEROW_TOKEN, tls = false } = {}) {
    const { createInsecure, createSsl } = grpc.credentials;
    const options = { "grpc.max_receive_message_length": 64 << 20 };
    const verifyOptions = {};
    const host = address.replace(/:\d+$/, "").replace(/^\[(.*)\]$/, "$1");
    if (tls && isIP(host)) {
      // TLS does not allow an IP address as the server name, so send a placeholder and verify against the address.
      options["grpc.ssl_target_name_override"] = "hedgerow.invalid";
      verifyOptions.checkServerIdentity = (_, certificate) => checkServerIdentity(host, certificate);
    }
    const credentials = tls ? createSsl(tls === true ? null : tls, null, null, verifyOptions) : createInsecure();
    this.stub = new HedgerowService(address, credentials, options);
    this.metadata = new grpc.Metadata();
    if (token) this.metadata.set("authorization", `Bearer ${token}`);
  }

  close() {
    this.stub.close();
  }

  // Calls the RPC `name`. Write a request's arrays in field order, since large ones are streamed in that order.
  async call(name, request, onProgress = () => {}) {
    const { requestStream, responseStream } = HedgerowService.service[name];
    const chunks = [];
    const message = packArrays(request, requestStream ? chunks : null);
    let call;
    const unaryReply = new Promise((resolve, reject) => {
      const callbacks = responseStream ? [] : [(error, reply) => (error ? reject(error) : resolve([reply]))];
      call = this.stub[name](...(requestStream ? [] : [message]), this.metadata, ...callbacks);
    });
    if (requestStream) {
      for (const part of [message, ...chunks.map((chunk) => ({ chunk }))]) call.write(part);
      call.end();
    }
    const replies = [];
    for await (const reply of responseStream ? call : await unaryReply) {
      if (reply.progress) onProgress(reply.progress);
      else replies.push(reply);
    }
    // The result is the last message that is not a chunk: WatchJob streams several statuses and no chunks.
    const resultIndex = replies.findLastIndex((reply) => !reply.chunk?.length);
    return unpackArrays(replies[resultIndex], replies.slice(resultIndex + 1).map((reply) => reply.chunk));
  }
}

function mapChildren(value, convert) {
  if (Array.isArray(value)) return value.map(convert);
  if (value === null || typeof value !== "object" || ArrayBuffer.isView(value)) return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, convert(item)]));
}

function packArrays(value, chunks) {
  if (!value?.numbers) return mapChildren(value, (item) => packArrays(item, chunks));
  const numbers = ArrayBuffer.isView(value.numbers) ? value.numbers : Float64Array.from(value.numbers);
  const dtype = Object.keys(ARRAY_TYPES).find((key) => numbers instanceof ARRAY_TYPES[key]);
  if (!dtype) throw new TypeError(`numbers must be one of ${Object.values(ARRAY_TYPES).map((type) => type.name)}`);
  const data = Buffer.from(numbers.buffer, numbers.byteOffset, numbers.byteLength);
  const shape = value.shape ?? [numbers.length];
  if (!chunks || data.length <= CHUNK_BYTES) return { dtype, shape, data };
  for (let start = 0; start < data.length; start += CHUNK_BYTES) chunks.push(data.subarray(start, start + CHUNK_BYTES));
  return { dtype, shape, streamed: true };
}

function unpackArrays(value, chunks) {
  if (!value?.dtype) return mapChildren(value, (item) => unpackArrays(item, chunks));
  const shape = (value.shape ?? []).map(Number);
  const numbers = new ARRAY_TYPES[value.dtype](shape.reduce((count, size) => count * size, 1));
  const bytes = new Uint8Array(numbers.buffer);
  for (let offset = 0; offset < bytes.length; ) {
    const part = value.streamed ? chunks.shift() : value.data;
    bytes.set(part, offset);
    offset += part.length;
  }
  return { shape, numbers };
}
