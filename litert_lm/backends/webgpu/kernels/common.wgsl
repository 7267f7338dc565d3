// Macros that several kernels share.
//
// A tensor is dense, [row][width]. Kernels move it in quads: four adjacent elements.

// Declares a tensor, and `NAME_quad`, which reads it. With `guard`, what lies past the row's end reads as zero.
#macro reader(name, width, guard=true)
#if width % 4 == 0
var<storage, read> {{ name }}: array<vec4f>;
fn {{ name }}_quad(row: u32, quad: u32) -> vec4f {
  #if guard
  if quad >= {{ width // 4 }}u { return vec4f(); }
  #endif
  return {{ name }}[row * {{ width // 4 }}u + quad];
}
#else
var<storage, read> {{ name }}: array<f32>;
fn {{ name }}_quad(row: u32, quad: u32) -> vec4f {
  var value = vec4f();
  #for i in range(4)
  if quad * 4u + {{ i }}u < {{ width }}u { value[{{ i }}] = {{ name }}[row * {{ width }}u + quad * 4u + {{ i }}u]; }
  #endfor
  return value;
}
#endif
#endmacro

// Declares a tensor, and `store_NAME`, which drops what lies past the row's end.
#macro writer(name, width)
var<storage, read_write> {{ name }}: array<{{ "f32" if width % 4 else "vec4f" }}>;
fn store_{{ name }}(row: u32, quad: u32, value: vec4f) {
  #if width % 4 == 0
  if quad < {{ width // 4 }}u { {{ name }}[row * {{ width // 4 }}u + quad] = value; }
  #else
  #for i in range(4)
  if quad * 4u + {{ i }}u < {{ width }}u { {{ name }}[row * {{ width }}u + quad * 4u + {{ i }}u] = value[{{ i }}]; }
  #endfor
  #endif
}
#endmacro

// Declares `NAME(value, thread)`: the sum or max over each run of `length` adjacent threads. All threads must call it.
// It has two levels of about sqrt(length), and so two barriers, whatever the subgroup size is.
#macro reduction(name, function, threads, length, type="f32")
#set lanes = (length ** 0.5) | round(0, "ceil") | int
#set runs = ceil_div(threads, length)
#set combine = "total + %s" if function == "sum" else "max(total, %s)"
var<workgroup> {{ name }}_values: array<{{ type }}, {{ runs * length }}>;
var<workgroup> {{ name }}_lanes: array<{{ type }}, {{ runs * lanes }}>;
fn {{ name }}(value: {{ type }}, thread: u32) -> {{ type }} {
  let lane = thread % {{ length }}u;
  let first = thread / {{ length }}u * {{ lanes }}u;
  var total = value;
  {{ name }}_values[thread] = value;
  workgroupBarrier();
  if lane < {{ lanes }}u {
    #for at in range(lanes, length, lanes)
    if lane + {{ at }}u < {{ length }}u { total = {{ combine % (name ~ "_values[thread + " ~ at ~ "u]") }}; }
    #endfor
    {{ name }}_lanes[first + lane] = total;
  }
  workgroupBarrier();
  total = {{ name }}_lanes[first];
  #for at in range(1, lanes)
  total = {{ combine % (name ~ "_lanes[first + " ~ at ~ "u]") }};
  #endfor
  return total;
}
#endmacro

// Declares the dispatch's constants, and `constant`, which reads one.
#macro constants()
var<storage, read> constants: array<vec4f>;
fn constant(at: u32) -> f32 { return constants[at / 4u][at % 4u]; }
#endmacro

// Declares `NAME` and `NAME_quad`, which run the statements that pointwise.py made of a chain.
#macro chain(name, statements)
fn {{ name }}(value: f32) -> f32 { var x = value; {{ statements }} return x; }
fn {{ name }}_quad(x: vec4f) -> vec4f { return vec4f({{ name }}(x.x), {{ name }}(x.y), {{ name }}(x.z), {{ name }}(x.w)); }
#endmacro

// A dispatch has at most 65,535 workgroups a side, so a long count is folded over y and z. Spare groups must not write.
#macro folded(group)
({{ group }}.y + {{ group }}.z * {{ FOLD }}u)
{%- endmacro %}

// What the host says about each row of the step. `sight` is 0 for plain causal attention. Its low half is how many later
// positions the row sees; its high half how many up to its own, or 0 for all.
#macro step_rows()
struct Row { slot: u32, position: u32, rows_left_in_span: u32, sight: u32 }
var<uniform> step_rows: array<Row, {{ MAX_ROWS }}>;
#endmacro

// `sum + dot(a, b)` as four fused multiply-adds; `dot` would cost a fifth instruction.
#macro multiply_add()
fn multiply_add(a: vec4f, b: vec4f, sum: f32) -> f32 {
  return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
#endmacro
