// Kernels that do nothing but one thing, as fast as the adapter can. Every workgroup does the same amount, and the
// first reports its result. Each thread or subgroup keeps `chains` sums, so that none waits for the one before.
#if kind == "matrix"
#include "matrix.wgsl"
var<storage, read> source: array<f16>;
#else
var<storage, read> source: array<{{ "vec4u" if kind == "read" else "u32" }}>;
#endif
var<storage, read_write> output: array<{{ "f32" if kind == "matrix" else "u32" }}>;

@compute @workgroup_size({{ threads }})
#if kind == "matrix"
#set area = tile.side * tile.side
fn main(@builtin(workgroup_id) group: vec3u, @builtin(subgroup_id) subgroup: u32) {
  let right = subgroupMatrixLoad<Right, row_major>(&source, {{ chains * area }}u, {{ tile.side }}u);
  #for j in range(chains)
  let left{{ j }} = subgroupMatrixLoad<Left, row_major>(&source, {{ j * area }}u, {{ tile.side }}u);
  var sums{{ j }} = Sums();
  #endfor
  for (var round = 0u; round < {{ rounds }}u; round++) {
    #for j in range(chains)
    sums{{ j }} = subgroupMatrixMultiplyAccumulate(left{{ j }}, right, sums{{ j }});
    #endfor
  }
  let first = (min(group.x, 1u) * {{ threads // tile.subgroup_size }}u + subgroup) * {{ chains * area }}u;
  #for j in range(chains)
  subgroupMatrixStore<row_major>(&output, first + {{ j * area }}u, sums{{ j }}, {{ tile.side }}u);
  #endfor
}
#else
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  var total = 0u;
  #if kind == "read"
  let first = group.x % (arrayLength(&source) / {{ threads * chains }}u) * {{ threads * chains }}u + thread;
  #for j in range(chains)
  total += dot(source[first + {{ j * threads }}u], vec4u(1u));
  #endfor
  #elif kind in ("f32", "i8")
  #set type = "f32" if kind == "f32" else "i32"
  let factor = bitcast<{{ type }}>(source[thread]);
  #for j in range(chains)
  var sum{{ j }} = bitcast<{{ type }}>(source[{{ (j + 1) * threads }}u + thread]);
  #endfor
  for (var round = 0u; round < {{ rounds // 8 }}u; round++) {
    #for j in (range(chains) | list) * 8
    #if kind == "f32"
    sum{{ j }} = fma(sum{{ j }}, factor, factor);
    #else
    sum{{ j }} += dot4I8Packed(bitcast<u32>(sum{{ (j + chains // 2) % chains }}), bitcast<u32>(factor));
    #endif
    #endfor
  }
  total = bitcast<u32>(sum0{% for j in range(1, chains) %} + sum{{ j }}{% endfor %});
  #endif
  // No compiler can know that the other workgroups' totals go unused.
  if group.x == 0u || total == 0x9e3779b9u { output[thread] = total; }
}
#endif
