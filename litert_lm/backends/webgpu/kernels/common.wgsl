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

// The sum or max of expressions, in pairs, so that few wait for another.
#macro combined(function, terms)
#if terms[1:]
#set left = combined(function, terms[:(terms | length) // 2]) | trim
#set right = combined(function, terms[(terms | length) // 2:]) | trim
{{ ("(%s + %s)" if function == "sum" else "max(%s, %s)") % (left, right) }}
#else
{{ terms[0] }}
#endif
#endmacro

// The sum or max of `count` elements of an array, from index `first`, `step` apart.
#macro total(function, array, first, count, step=1)
#set terms = []
#for at in range(0, count * step, step)
#set _ = terms.append("%s[%s + %du]" % (array, first, at))
#endfor
{{ combined(function, terms) | trim }}
{%- endmacro %}

// Declares `NAME(value, thread)`: the sum or max over each run of `length` adjacent threads. All threads must call it.
// It has two levels of about sqrt(length), and so two barriers, whatever the subgroup size is. A kernel that has
// barriers of its own can call the three stages between those. With `single`, there is one run, and later threads are left out.
#macro reduction(name, function, threads, length, single=false)
#set lanes = [ceil_div((length ** 0.5) | int, 4) * 4, length] | min
#set runs = 1 if single else ceil_div(threads, length)
#set lane = "thread" if single else "thread %% %du" % length
#set first = "0u" if single else "thread / %du * %du" % (length, lanes)
var<workgroup> {{ name }}_values: array<f32, {{ runs * length }}>;
var<workgroup> {{ name }}_lanes: array<f32, {{ runs * lanes }}>;
fn {{ name }}_offer(value: f32, thread: u32) {
  if thread < {{ runs * length }}u { {{ name }}_values[thread] = value; }
}
fn {{ name }}_gather(thread: u32) {
  if {{ lane }} >= {{ lanes }}u { return; }
  var total = {{ total(function, name ~ "_values", "thread", length // lanes, lanes) }};
  #if length % lanes
  if {{ lane }} < {{ length % lanes }}u {
    total = {{ combined(function, ["total", "%s_values[thread + %du]" % (name, length - length % lanes)]) | trim }};
  }
  #endif
  {{ name }}_lanes[{{ first }} + {{ lane }}] = total;
}
fn {{ name }}_total(thread: u32) -> f32 { return {{ total(function, name ~ "_lanes", first, lanes) }}; }
fn {{ name }}(value: f32, thread: u32) -> f32 {
  {{ name }}_offer(value, thread);
  workgroupBarrier();
  {{ name }}_gather(thread);
  workgroupBarrier();
  return {{ name }}_total(thread);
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
