// The frame of the recurrent kernels. A thread keeps one column of a slot's state in registers, and takes it through a
// span's rows in order. x runs over the step's rows, and only the workgroups of a span's first row do anything.
#from "common.wgsl" import folded, step_rows

#macro declarations()
{{ step_rows() }}
var<storage, read_write> state: array<f32>;
var<storage, read_write> output: array<f32>;
#endmacro

#macro begin(columns, threads)
  let column = {{ folded("group") }} * {{ threads }}u + thread;
  let first = step_rows[group.x];
  if column >= {{ columns }}u || (group.x > 0u && step_rows[max(group.x, 1u) - 1u].rows_left_in_span > 0u) { return; }
  let last_row = group.x + first.rows_left_in_span;
#endmacro
