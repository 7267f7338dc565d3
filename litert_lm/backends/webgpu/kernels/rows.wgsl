// Computes rows as row_source.wgsl describes, a workgroup each, and stores them as one of:
//
//   f32   a dense tensor
//   i8    bytes in blocks of 32; `factors` has each block's (scale, scale * sum of its codes)
//   f16   halves, padded to whole blocks; `factors` has the row's scale, which keeps any row within their range
#from "common.wgsl" import writer, reduction, folded
#import "row_source.wgsl" as row_source
#include "math.wgsl"
#set count = ceil_div(source.width, 4 * threads)
#set padded_quads = ceil_div(source.width, 32) * 8

{{ row_source.declarations(source, threads) }}
#if source.norm or source.branch_norm
var<storage, read> constants: array<vec4f>;
#endif
#if operand == "f32"
{{ writer("output", source.width) }}
#elif operand == "i8"
var<storage, read_write> output: array<u32>;
var<storage, read_write> factors: array<vec2f>;
var<workgroup> quad_peaks: array<f32, {{ threads }}>;
var<workgroup> quad_sums: array<f32, {{ threads }}>;
#else
var<storage, read_write> output: array<vec2u>;
var<storage, read_write> factors: array<f32>;
{{ reduction("row_max", "max", threads, threads) }}
#endif

fn peak_of(quad: vec4f) -> f32 { return max(max(abs(quad.x), abs(quad.y)), max(abs(quad.z), abs(quad.w))); }

#if operand == "i8"
fn store_bytes(row: u32, quad: u32, value: vec4f, thread: u32) {
  let first = thread / 8u * 8u;
  quad_peaks[thread] = peak_of(value);
  workgroupBarrier();
  var peak = 1e-30;
  #for i in range(8)
  peak = max(peak, quad_peaks[first + {{ i }}u]);
  #endfor
  let codes = round(value * (127.0 / peak));
  quad_sums[thread] = dot(codes, vec4f(1.0));
  workgroupBarrier();
  if quad >= {{ padded_quads }}u { return; }
  let bytes = (bitcast<vec4u>(vec4i(codes)) & vec4u(255u)) << vec4u(0u, 8u, 16u, 24u);
  output[row * {{ padded_quads }}u + quad] = bytes.x | bytes.y | bytes.z | bytes.w;
  if thread == first {
    let code_sum = {% for i in range(8) %}quad_sums[first + {{ i }}u]{{ " + " if not loop.last }}{% endfor %};
    factors[(row * {{ padded_quads }}u + quad) / 8u] = vec2f(1.0, code_sum) * (peak / 127.0);
  }
}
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
