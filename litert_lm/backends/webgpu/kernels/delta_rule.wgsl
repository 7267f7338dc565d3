// The gated delta rule, as scan.wgsl describes. The state is [head][key element][value element], and its columns are
// independent, so a thread has one value element of one head.
#from "common.wgsl" import reader
#import "scan.wgsl" as scan
#set quads = ceil_div(key_size, 4)
{{ scan.declarations() }}
{{ reader("queries", key_size, false) }}
{{ reader("keys", key_size, false) }}
var<storage, read> values: array<f32>;
var<storage, read> log_decays: array<f32>;
var<storage, read> strengths: array<f32>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
{{ scan.begin(heads * size, threads) }}
  let head = column / {{ size }}u;
  let own_state = (first.slot * {{ heads }}u + head) * {{ key_size * size }}u + column % {{ size }}u;
  #for quad in range(quads)
  var memory{{ quad }} = vec4f();
  #endfor
  if first.position > 0u {
    #for i in range(key_size)
    memory{{ i // 4 }}[{{ i % 4 }}] = state[own_state + {{ i * size }}u];
    #endfor
  }

  for (var row = group.x; row <= last_row; row++) {
    let at = row * {{ heads }}u + head;
    let decay = exp(log_decays[at]);
    var recalled = vec4f();
    #for quad in range(quads)
    recalled += keys_quad(at, {{ quad }}u) * memory{{ quad }};
    #endfor
    let correction = strengths[at] * (values[row * {{ heads * size }}u + column] - decay * dot(recalled, vec4f(1.0)));
    var answer = vec4f();
    #for quad in range(quads)
    memory{{ quad }} = memory{{ quad }} * decay + keys_quad(at, {{ quad }}u) * correction;
    answer += queries_quad(at, {{ quad }}u) * memory{{ quad }};
    #endfor
    output[row * {{ heads * size }}u + column] = dot(answer, vec4f(1.0));
  }
  #for i in range(key_size)
  state[own_state + {{ i * size }}u] = memory{{ i // 4 }}[{{ i % 4 }}];
  #endfor
}
