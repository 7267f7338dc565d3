// A short causal convolution of each channel, as scan.wgsl describes. The state is [earlier row][channel].
#import "scan.wgsl" as scan
{{ scan.declarations() }}
var<storage, read> x: array<f32>;
var<storage, read> constants: array<f32>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
{{ scan.begin(width, threads) }}
  let own_state = first.slot * {{ (taps - 1) * width }}u + column;
  #for j in range(taps)
  let tap{{ j }} = constants[{{ j * width }}u + column];
  #endfor
  #for j in range(taps - 1)
  var earlier{{ j }} = select(state[own_state + {{ j * width }}u], 0.0, first.position == 0u);
  #endfor

  // Eight loads are in flight at once, because one thread alone is bound by their latency.
  for (var row = group.x; row <= last_row; row += 8u) {
    #for i in range(8)
    let x{{ i }} = x[min(row + {{ i }}u, last_row) * {{ stride }}u + {{ offset }}u + column];
    #endfor
    #for i in range(8)
    if row + {{ i }}u <= last_row {
      output[(row + {{ i }}u) * {{ width }}u + column] =
        {% for j in range(taps - 1) %}earlier{{ j }} * tap{{ j }} + {% endfor %}x{{ i }} * tap{{ taps - 1 }};
      #for j in range(taps - 1)
      earlier{{ j }} = {{ "x%d" % i if loop.last else "earlier%d" % (j + 1) }};
      #endfor
    }
    #endfor
  }
  #for j in range(taps - 1)
  state[own_state + {{ j * width }}u] = earlier{{ j }};
  #endfor
}
