// A matrix product for one row or a few, which reads each weight once. With `source`, it first computes its one input
// row as row_source.wgsl describes. With `packs_for`, it leaves its output packed for the next int8 product.
//
// Threads form a grid of `k_lanes` by `column_lanes`. A thread takes every `k_lanes`th block of `depth` weight rows,
// and multiplies them by `tokens` input rows. The lanes' sums then meet in shared memory.
#from "common.wgsl" import reader, folded, multiply_add, total
#import "row_source.wgsl" as row_source
#import "int8.wgsl" as int8
#set threads = tile.k_lanes * tile.column_lanes
#set halves = 2 if target.gate else 1
#set columns = tile.column_lanes * tile.depth // halves
#set bytes = tile.operand == "i8"
#set scales_late = not bytes and format.scales and not format.offsets and not format.splits_blocks and tile.tokens < 4
// An odd number of quads, so that a row of sums is read by vectors, and rows spread over the memory banks.
#set lane_stride = (tile.k_lanes + 3) // 8 * 8 + 4
// An RMS norm's divisor commutes with the product, so its reduction can use the barriers that are there anyway.
#set defers = source and source.norm and source.norm.bias is none and not source.last_chain and source.step is none
#set stores = "bytes" if target.packs_for else "floats"
#include "math.wgsl"
#include "weight.wgsl"
#include "product_output.wgsl"
{{ int8.products(format) if bytes else multiply_add() }}

#if source
{{ row_source.declarations(source, threads) }}
#if bytes
{{ int8.packer("input", format.blocks, format.bits, source.step) }}
var<workgroup> staged_bytes: array<u32, {{ format.blocks * 8 }}>;
var<workgroup> staged_factors: array<InputFactors, BLOCKS>;
#else
// A spare quad after each block spreads the blocks over the memory banks.
var<workgroup> staged: array<vec4f, {{ format.blocks * 9 }}>;
fn input_stage(at: u32, quad: vec4f) { staged[at + at / 8u] = quad; }
#endif
#elif bytes
var<storage, read> x: array<vec4u>;
var<storage, read> factors: array<vec2f>;
#else
{{ reader("x", format.columns, format.columns % 32 != 0) }}
#endif
// [token][weight row][k lane]
var<workgroup> sums: array<f32, {{ tile.tokens * tile.depth * tile.column_lanes * lane_stride }}>;

fn lanes_total(index: u32) -> f32 {
  let first = index * {{ lane_stride }}u;
  return {{ total("sum", "sums", "first", tile.k_lanes) }};
}

#if target.packs_for
var<storage, read_write> output_factors: array<vec2f>;
var<workgroup> results: array<f32, {{ tile.tokens * columns }}>;
{{ int8.packer("output", tile.tokens * columns // 32, target.packs_for, target.step) }}
#endif

#macro fetch(block)
    #for r in range(tile.depth)
    fetched{{ r }} = fetch_block(weight_row{{ r }}, {{ block }});
    #endfor
#endmacro

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let first_row = group.x * {{ tile.tokens }}u;
  let first_column = {{ folded("group") }} * {{ columns }}u;
  // Neighbours share whichever operand is the larger to fetch: a run of weights, or a block of f32 inputs.
  #if bytes or (source and format.bits > 4)
  let column_lane = thread / {{ tile.k_lanes }}u;
  let k_lane = thread % {{ tile.k_lanes }}u;
  #else
  let column_lane = thread % {{ tile.column_lanes }}u;
  let k_lane = thread / {{ tile.column_lanes }}u;
  #endif

  var block = k_lane;
  #for r in range(tile.depth)
  #set column = r % (tile.depth // halves) * tile.column_lanes
  let weight_row{{ r }} = weight_row(first_column + {{ column }}u + column_lane, {{ r * halves // tile.depth }}u);
  var fetched{{ r }}: Fetched;
  #for t in range(tile.tokens)
  var sum{{ r }}_{{ t }} = 0.0;
  #endfor
  #endfor

  #if source
  // The first weights travel while the input row is computed. Loads return in order, so the row's go first.
  #call row_source.compute_row(source, threads, "first_row", "first_column == 0u", defers)
{{ fetch("block") }}
  #endcall
  #for j in range(ceil_div(source.width, 4 * threads))
  { let quad = thread + {{ j * threads }}u; if quad < BLOCKS * 8u { input_stage(quad, row{{ j }}); } }
  #endfor
  #if ceil_div(source.width, 4 * threads) * threads < format.blocks * 8
  for (var quad = thread + {{ ceil_div(source.width, 4) }}u; quad < BLOCKS * 8u; quad += {{ threads }}u) {
    input_stage(quad, vec4f());
  }
  #endif
  workgroupBarrier();
  {{ "row_sum_gather(thread);" if defers }}
  #if bytes
  #for first in range(0, format.blocks * 8, threads)
  if thread + {{ first }}u < BLOCKS * 8u {
    let at = thread + {{ first }}u;
    let word = input_word(at);
    staged_bytes[at] = word.bytes;
    if at % 8u == 0u { staged_factors[at / 8u] = input_factors(word.factors); }
  }
  #endfor
  workgroupBarrier();
  #endif
  #else
{{ fetch("block") }}
  #endif

  {{ "loop" if tile.k_lanes < format.blocks }} {
    #for r in range(tile.depth)
    let block{{ r }} = unpack_block(fetched{{ r }});
    #endfor
    #if tile.fetches_ahead
    if block + {{ tile.k_lanes }}u < BLOCKS {
{{ fetch("block + %du" % tile.k_lanes) }}
    }
    #endif
    #if bytes
    #for r in range(tile.depth)
    let low{{ r }} = weight_bytes_0(block{{ r }});
    let high{{ r }} = weight_bytes_1(block{{ r }});
    let factors{{ r }} = weight_factors(block{{ r }});
    #endfor
    #for t in range(tile.tokens)
    {
      #if source
      #for half in range(2)
      let x{{ half }} = vec4u({% for i in range(4) %}staged_bytes[block * 8u + {{ 4 * half + i }}u], {% endfor %});
      #endfor
      let x_factors = staged_factors[block];
      #else
      let at = (first_row + {{ t }}u) * BLOCKS + block;
      let x0 = x[2u * at];
      let x1 = x[2u * at + 1u];
      let x_factors = input_factors(factors[at]);
      #endif
      #for r in range(tile.depth)
      sum{{ r }}_{{ t }} = add_block(sum{{ r }}_{{ t }}, x0, x1, x_factors, low{{ r }}, high{{ r }}, factors{{ r }});
      #endfor
    }
    #endfor
    #else
    #set into = "unscaled" if scales_late else "sum"
    #for r in range(tile.depth) if scales_late
    #for t in range(tile.tokens)
    var unscaled{{ r }}_{{ t }} = 0.0;
    #endfor
    #endfor
    #for quad in range(8)
    {
      #for r in range(tile.depth)
      let weights{{ r }} = {{ "codes" if scales_late else "values" }}_{{ quad }}(block{{ r }});
      #endfor
      #for t in range(tile.tokens)
      #if source
      let x{{ t }} = staged[block * 9u + {{ quad }}u];
      #else
      let x{{ t }} = x_quad(first_row + {{ t }}u, block * 8u + {{ quad }}u);
      #endif
      #for r in range(tile.depth)
      {{ into }}{{ r }}_{{ t }} = multiply_add(weights{{ r }}, x{{ t }}, {{ into }}{{ r }}_{{ t }});
      #endfor
      #endfor
    }
    #endfor
    #for r in range(tile.depth) if scales_late
    #for t in range(tile.tokens)
    sum{{ r }}_{{ t }} += unscaled{{ r }}_{{ t }} * block{{ r }}.scale.x;
    #endfor
    #endfor
    #endif
    #if tile.k_lanes < format.blocks
    block += {{ tile.k_lanes }}u;
    if block >= BLOCKS { break; }
{{ fetch("block") if not tile.fetches_ahead }}
    #endif
  }

  #for t in range(tile.tokens)
  #for r in range(tile.depth)
  sums[({{ (t * tile.depth + r) * tile.column_lanes }}u + column_lane) * {{ lane_stride }}u + k_lane] = sum{{ r }}_{{ t }};
  #endfor
  #endfor
  workgroupBarrier();
  #for first in range(0, tile.tokens * columns, threads)
  if thread + {{ first }}u < {{ tile.tokens * columns }}u {
    let token = (thread + {{ first }}u) / {{ columns }}u;
    let column = (thread + {{ first }}u) % {{ columns }}u;
    let index = token * {{ columns * halves }}u + column;
    let factor = {{ row_source.norm_factor(source, source.norm, "row_sum_total(thread)") if defers else "1.0" }};
    #set totals = "factor * lanes_total(index)" ~ (", factor * lanes_total(index + %du)" % columns if target.gate else "")
    #if target.packs_for
    results[thread + {{ first }}u] = finish(first_column + column, {{ totals }});
    #else
    store_product(first_row + token, first_column + column, {{ totals }});
    #endif
  }
  #endfor
  #if target.packs_for
  workgroupBarrier();
  for (var at = thread; at < {{ tile.tokens * columns // 4 }}u; at += {{ threads }}u) {
    output_stage(at, vec4f({% for i in range(4) %}results[at * 4u + {{ i }}u], {% endfor %}));
  }
  workgroupBarrier();
  for (var at = thread; at < {{ tile.tokens * columns // 4 }}u; at += {{ threads }}u) {
    if first_column + at % {{ columns // 4 }}u * 4u >= OUTPUTS { continue; }
    let word = output_word(at);
    let index = ((first_row + at / {{ columns // 4 }}u) * OUTPUTS + first_column) / 4u + at % {{ columns // 4 }}u;
    output[index] = word.bytes;
    if at % 8u == 0u { output_factors[index / 8u] = word.factors; }
  }
  #endif
}
