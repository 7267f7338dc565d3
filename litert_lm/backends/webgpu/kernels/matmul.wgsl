// A tiled matrix product for many rows, in f32 or by int8 dot products on rows that rows.wgsl has packed.
//
// A workgroup makes `rows` x `columns` sums, and a thread `row_depth` x `column_depth` of them, spread across the tile.
// Each round stages `blocks` blocks of both operands in shared memory as [vector][row], while the next ones load.
// With splits, z picks a share of the blocks, and the output is [row][split][column] for a later sum.
#from "common.wgsl" import reader, multiply_add
#from "int8.wgsl" import products
#set row_lanes = tile.rows // tile.row_depth
#set column_lanes = tile.columns // tile.column_depth
#set threads = row_lanes * column_lanes
#set halves = 2 if target.gate else 1
#set int8 = tile.operand == "i8"
#set vectors = 2 if int8 else 8
#set vector_type = "vec4u" if int8 else "vec4f"
#set x_loads = ceil_div(tile.rows * tile.blocks * vectors, threads)
#set factor_loads = ceil_div(tile.rows * tile.blocks, threads) if int8 else 0
#set weight_loads = ceil_div(tile.columns * tile.blocks, threads)
#set ragged = format.blocks % tile.blocks != 0
#set x_stride = tile.rows + tile.padding
#set stores = "floats"
#import "tiles.wgsl" as tiles with context
#include "math.wgsl"
#include "weight.wgsl"
#include "product_output.wgsl"

var<workgroup> x_tile: array<{{ vector_type }}, {{ tile.blocks * vectors * x_stride }}>;
var<workgroup> weight_tile: array<{{ vector_type }}, {{ tile.blocks * vectors * tile.columns }}>;
#if int8
{{ products(format) }}
var<storage, read> x: array<vec4u>;
var<storage, read> factors: array<vec2f>;
var<workgroup> x_tile_factors: array<InputFactors, {{ tile.blocks * tile.rows }}>;
var<workgroup> weight_tile_factors: array<WeightFactors, {{ tile.blocks * tile.columns }}>;
fn x_quad(row: u32, vector: u32) -> vec4u { return x[row * BLOCKS * 2u + min(vector, BLOCKS * 2u - 1u)]; }
#else
{{ reader("x", format.columns, ragged or format.columns % 32 != 0) }}
{{ multiply_add() }}
#endif

#macro fetch(block)
    #for j in range(x_loads)
    next_x{{ j }} = x_quad(first_row + x_item{{ j }} / {{ tile.blocks * vectors }}u, {{ block }} * {{ vectors }}u + x_item{{ j }} % {{ tile.blocks * vectors }}u);
    #endfor
    #for j in range(factor_loads)
    next_factor{{ j }} = factors[(first_row + factor_item{{ j }} / {{ tile.blocks }}u) * BLOCKS + min({{ block }} + factor_item{{ j }} % {{ tile.blocks }}u, BLOCKS - 1u)];
    #if ragged
    if {{ block }} + factor_item{{ j }} % {{ tile.blocks }}u >= BLOCKS { next_factor{{ j }} = vec2f(); }
    #endif
    #endfor
{{ tiles.fetch_weights(block, weight_loads) }}
#endmacro

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
{{ tiles.product_tile(threads, halves, weight_loads) }}
  let column_lane = thread % {{ column_lanes }}u;
  let row_lane = thread / {{ column_lanes }}u;

  // The inputs that this thread stages. Spare threads repeat the last item.
  #for j in range(x_loads)
  let x_item{{ j }} = min(thread + {{ j * threads }}u, {{ tile.rows * tile.blocks * vectors - 1 }}u);
  var next_x{{ j }}: {{ vector_type }};
  #endfor
  #for j in range(factor_loads)
  let factor_item{{ j }} = min(thread + {{ j * threads }}u, {{ tile.rows * tile.blocks - 1 }}u);
  var next_factor{{ j }}: vec2f;
  #endfor
  #for m in range(tile.row_depth)
  #for n in range(tile.column_depth)
  var sum{{ m }}_{{ n }} = 0.0;
  #endfor
  #endfor

{{ fetch("first_block") }}
  for (var block = first_block; block < end_block; block += {{ tile.blocks }}u) {
    #for j in range(x_loads)
    x_tile[x_item{{ j }} % {{ tile.blocks * vectors }}u * {{ x_stride }}u + x_item{{ j }} / {{ tile.blocks * vectors }}u] = next_x{{ j }};
    #endfor
    #for j in range(factor_loads)
    x_tile_factors[factor_item{{ j }} % {{ tile.blocks }}u * {{ tile.rows }}u + factor_item{{ j }} / {{ tile.blocks }}u] = input_factors(next_factor{{ j }});
    #endfor
    #for j in range(weight_loads)
    if thread + {{ j * threads }}u < {{ tile.columns * tile.blocks }}u {
      let part = weight_item{{ j }} % {{ tile.blocks }}u;
      let unpacked = unpack_block(next_block{{ j }});
      #for v in range(vectors)
      weight_tile[(part * {{ vectors }}u + {{ v }}u) * {{ tile.columns }}u + tile_column{{ j }}] =
        {{ "weight_bytes" if int8 else "values" }}_{{ v }}(unpacked);
      #endfor
      #if int8
      weight_tile_factors[part * {{ tile.columns }}u + tile_column{{ j }}] = weight_factors(unpacked);
      #endif
    }
    #endfor
    workgroupBarrier();
    if block + {{ tile.blocks }}u < end_block {
{{ fetch("(block + %du)" % tile.blocks) }}
    }

    // A step is a block of bytes, or a quad of floats.
    #set step_vectors = 2 if int8 else 1
    for (var at = 0u; at < {{ tile.blocks * vectors // step_vectors }}u; at++) {
      #for n in range(tile.column_depth)
      #for v in range(step_vectors)
      let w{{ n }}_{{ v }} = weight_tile[(at * {{ step_vectors }}u + {{ v }}u) * {{ tile.columns }}u + {{ n * column_lanes }}u + column_lane];
      #endfor
      #if int8
      let w{{ n }}_factor = weight_tile_factors[at * {{ tile.columns }}u + {{ n * column_lanes }}u + column_lane];
      #endif
      #endfor
      #for m in range(tile.row_depth)
      {
        #for v in range(step_vectors)
        let x{{ v }} = x_tile[(at * {{ step_vectors }}u + {{ v }}u) * {{ x_stride }}u + {{ m * row_lanes }}u + row_lane];
        #endfor
        #if int8
        let x_factor = x_tile_factors[at * {{ tile.rows }}u + {{ m * row_lanes }}u + row_lane];
        #endif
        #for n in range(tile.column_depth)
        #if not int8
        sum{{ m }}_{{ n }} = multiply_add(x0, w{{ n }}_0, sum{{ m }}_{{ n }});
        #else
        sum{{ m }}_{{ n }} = add_block(sum{{ m }}_{{ n }}, x0, x1, x_factor, w{{ n }}_0, w{{ n }}_1, w{{ n }}_factor);
        #endif
        #endfor
      }
      #endfor
    }
    workgroupBarrier();
  }

  #for m in range(tile.row_depth)
  #for n in range(tile.column_depth // halves)
  store_product((first_row + {{ m * row_lanes }}u + row_lane) * {{ tile.splits }}u + group.z, first_column + {{ n * column_lanes }}u + column_lane,
    sum{{ m }}_{{ n }}{{ ", sum%d_%d" % (m, n + tile.column_depth // 2) if target.gate }});
  #endfor
  #endfor
}
