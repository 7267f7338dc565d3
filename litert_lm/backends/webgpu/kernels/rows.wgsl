// Computes rows as row_source.wgsl describes, a workgroup each, and stores them as one of:
//
//   f32   a dense tensor
//   i8    bytes and `factors`, as int8.wgsl describes, for weights of so many `bits`
//   f16   halves, padded to whole blocks; `factors` has the row's scale, which keeps any row within their range
#from "common.wgsl" import constants, writer, reduction, folded
#import "row_source.wgsl" as row_source
#import "int8.wgsl" as int8
#include "math.wgsl"
#set count = ceil_div(source.width, 4 * threads)
#set padded_quads = ceil_div(source.width, 32) * 8

{{ row_source.declarations(source, threads) }}
{{ constants() }}
#if operand == "f32"
{{ writer("output", source.width) }}
#elif operand == "i8"
var<storage, read_write> output: array<u32>;
var<storage, read_write> factors: array<vec2f>;
{{ int8.packer("input", threads // 8, bits, source.step) }}

fn store_bytes(row: u32, quad: u32, value: vec4f, thread: u32) {
  input_stage(thread, value);
  workgroupBarrier();
  let word = input_word(thread);
  workgroupBarrier();
  if quad >= {{ padded_quads }}u { return; }
  output[row * {{ padded_quads }}u + quad] = word.bytes;
  if quad % 8u == 0u { factors[(row * {{ padded_quads }}u + quad) / 8u] = word.factors; }
}
#else
var<storage, read_write> output: array<vec2u>;
var<storage, read_write> factors: array<f32>;
{{ reduction("row_max", "max", threads, threads, single=true) }}

fn peak_of(quad: vec4f) -> f32 { return max(max(abs(quad.x), abs(quad.y)), max(abs(quad.z), abs(quad.w))); }
#endif

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  if {{ folded("group") }} >= {{ rows_per_row }}u { return; }
  let row = group.x * {{ rows_per_row }}u + {{ folded("group") }};
{{ row_source.compute_row(source, threads, "row", "true") }}
  #if operand == "f16"
  var peak = 1e-30;
  #for j in range(count)
  peak = max(peak, peak_of(row{{ j }}));
  #endfor
  let scale = row_max(peak, thread) / 16384.0;
  if thread == 0u { factors[row] = scale; }
  #endif
  #for j in range(count)
  #set quad = "thread + %du" % (j * threads)
  #if operand == "f32"
  store_output(row, {{ quad }}, row{{ j }});
  #elif operand == "i8"
  store_bytes(row, {{ quad }}, row{{ j }}, thread);
  #else
  if {{ quad }} < {{ padded_quads }}u {
    output[row * {{ padded_quads }}u + {{ quad }}] = vec2u(pack2x16float(row{{ j }}.xy / scale), pack2x16float(row{{ j }}.zw / scale));
  }
  #endif
  #endfor
}
