// A tiled matrix product on the GPU's matrix units, for rows that rows.wgsl has packed as halves.
//
// A workgroup makes `rows` x `columns` sums, and a subgroup `row_depth` x `column_depth` of them. Each round stages
// `blocks` blocks of both operands in shared memory while the next ones load. Splits are as in matmul.wgsl.
#include "matrix.wgsl"
#set side = tile.side
#set column_groups = tile.columns // tile.column_depth
#set subgroups = tile.rows // tile.row_depth * column_groups
#set threads = subgroups * tile.subgroup_size
#set halves = 2 if target.gate else 1
#set down = tile.row_depth // side
#set across = tile.column_depth // side
#set vectors = 4 * tile.blocks
#set stride = vectors + 1
#set x_loads = ceil_div(tile.rows * vectors, threads)
#set weight_loads = ceil_div(tile.columns * tile.blocks, threads)
#set sum_stride = tile.column_depth // 4 + 1
#set stores = "quads"
#import "tiles.wgsl" as tiles with context
#include "math.wgsl"
#include "weight.wgsl"
#include "product_output.wgsl"

var<storage, read> x: array<vec4u>;
var<storage, read> factors: array<f32>;
// The rows of x, then those of the weights. At the end, a strip of each subgroup's sums.
var<workgroup> staged: array<vec4u, {{ [(tile.rows + tile.columns) * stride, subgroups * side * sum_stride] | max }}>;

#macro fetch(block)
    #for j in range(x_loads)
    next_x{{ j }} = x[x_at{{ j }} + min({{ block }} * 4u + x_item{{ j }} % {{ vectors }}u, BLOCKS * 4u - 1u)];
    #if format.blocks % tile.blocks
    if {{ block }} * 4u + x_item{{ j }} % {{ vectors }}u >= BLOCKS * 4u { next_x{{ j }} = vec4u(); }
    #endif
    #endfor
{{ tiles.fetch_weights(block, weight_loads) }}
#endmacro

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(subgroup_id) subgroup: u32, @builtin(subgroup_invocation_id) lane: u32) {
  let thread = subgroup * {{ tile.subgroup_size }}u + lane;
{{ tiles.product_tile(threads, halves, weight_loads) }}
  let own_row = subgroup / {{ column_groups }}u * {{ tile.row_depth }}u;
  let own_column = subgroup % {{ column_groups }}u * {{ tile.column_depth // halves }}u;

  // The inputs that this thread stages. Spare threads repeat the last item.
  #for j in range(x_loads)
  let x_item{{ j }} = min(thread + {{ j * threads }}u, {{ tile.rows * vectors - 1 }}u);
  let x_at{{ j }} = (first_row + x_item{{ j }} / {{ vectors }}u) * BLOCKS * 4u;
  var next_x{{ j }}: vec4u;
  #endfor
  #for m in range(down)
  #for n in range(across)
  var sums{{ m }}_{{ n }} = Sums();
  #endfor
  #endfor

{{ fetch("first_block") }}
  for (var block = first_block; block < end_block; block += {{ tile.blocks }}u) {
    #for j in range(x_loads)
    staged[x_item{{ j }} + x_item{{ j }} / {{ vectors }}u] = next_x{{ j }};
    #endfor
    #for j in range(weight_loads)
    if thread + {{ j * threads }}u < {{ tile.columns * tile.blocks }}u {
      let unpacked = unpack_block(next_block{{ j }});
      #for v in range(4)
      staged[{{ tile.rows * stride + v }}u + weight_item{{ j }} * 4u + tile_column{{ j }}] =
        halves(values_{{ 2 * v }}(unpacked), values_{{ 2 * v + 1 }}(unpacked));
      #endfor
    }
    #endfor
    workgroupBarrier();
    if block + {{ tile.blocks }}u < end_block {
{{ fetch("(block + %du)" % tile.blocks) }}
    }
    #for k in range(0, vectors, side // 8)
    {
      #for n in range(across)
      #set column = n % (across // halves) * side + n * halves // across * (tile.columns // 2)
      let weights{{ n }} = subgroupMatrixLoad<Right, col_major>(&staged, (own_column + {{ tile.rows + column }}u) * {{ stride }}u + {{ k }}u, {{ stride }}u);
      #endfor
      #for m in range(down)
      let x{{ m }} = subgroupMatrixLoad<Left, row_major>(&staged, (own_row + {{ m * side }}u) * {{ stride }}u + {{ k }}u, {{ stride }}u);
      #for n in range(across)
      sums{{ m }}_{{ n }} = subgroupMatrixMultiplyAccumulate(x{{ m }}, weights{{ n }}, sums{{ m }}_{{ n }});
      #endfor
      #endfor
    }
    #endfor
    workgroupBarrier();
  }

  #set quads = tile.column_depth // halves // 4
  let strip = subgroup * {{ side * sum_stride }}u;
  #for m in range(down)
  #for n in range(across)
  subgroupMatrixStore<row_major>(&staged, strip + {{ n * side // 4 }}u, sums{{ m }}_{{ n }}, {{ sum_stride }}u);
  #endfor
  workgroupBarrier();
  for (var item = lane; item < {{ side * quads }}u; item += {{ tile.subgroup_size }}u) {
    let row = first_row + own_row + {{ m * side }}u + item / {{ quads }}u;
    let at = strip + item / {{ quads }}u * {{ sum_stride }}u + item % {{ quads }}u;
    store_products(row * {{ tile.splits }}u + group.z, first_column + own_column + item % {{ quads }}u * 4u,
      bitcast<vec4f>(staged[at]) * factors[row]{{ ", bitcast<vec4f>(staged[at + %du]) * factors[row]" % quads if target.gate }});
  }
  workgroupBarrier();
  #endfor
}
