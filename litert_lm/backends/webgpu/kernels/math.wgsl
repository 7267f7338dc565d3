// Scalar functions, in forms that stay finite on every GPU.

// Stands for minus infinity, which WGSL does not promise to have.
const LOWEST = -3e38f;

// Some drivers compute tanh from exp, and give NaN for large arguments.
fn apply_tanh(x: f32) -> f32 { return select(tanh(clamp(x, -10.0, 10.0)), x - x * x * x / 3.0, abs(x) < 0.02); }
fn apply_sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exp(min(-x, 80.0))); }
fn apply_silu(x: f32) -> f32 { return x * apply_sigmoid(x); }
fn apply_relu(x: f32) -> f32 { return max(x, 0.0); }
fn apply_gelu_tanh(x: f32) -> f32 { return x * apply_sigmoid(1.5957691216 * (x + 0.044715 * x * x * x)); }

// erfc by Abramowitz and Stegun's formula 7.1.26, within 1.5e-7.
fn apply_gelu(x: f32) -> f32 {
  let t = 1.0 / (1.0 + 0.2316419 * abs(x));
  let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  let tail = 0.5 * series * exp(-0.5 * x * x);
  return x * select(1.0 - tail, tail, x < 0.0);
}

// A GPU's log has an absolute error near 1, which would swamp a small x.
fn log1p(x: f32) -> f32 { return select(log(1.0 + x), x * (1.0 + x * (x * (1.0 / 3.0 - x / 4.0) - 0.5)), abs(x) < 0.03); }
fn apply_softplus(x: f32) -> f32 { return max(x, 0.0) + log1p(exp(-abs(x))); }

// sin and cos are accurate only in [-pi, pi]. The first two parts of 2 pi are short, so that their multiples are exact.
fn reduce_angle(x: f32) -> f32 {
  let turns = round(x * 0.15915494309);
  return fma(turns, -3.019916e-7, fma(turns, -0.0019350051879882812, fma(turns, -6.28125, x)));
}
fn apply_sin(x: f32) -> f32 { return sin(reduce_angle(x)); }
fn apply_cos(x: f32) -> f32 { return cos(reduce_angle(x)); }

// RoPE's (cos, sin). `phase` is the turn per position in units of 2^-32, so whole turns drop out by overflow, exactly.
fn rotation(position: u32, phase: u32) -> vec2f {
  let angle = f32(bitcast<i32>(position * phase)) * 1.4629180792671596e-9;
  return vec2f(cos(angle), sin(angle));
}

// WGSL's pow is undefined for a base that is not positive.
fn power(x: f32, y: f32) -> f32 {
  if x == 0.0 { return f32(y == 0.0); }
  return pow(abs(x), y) * select(1.0, -1.0, x < 0.0 && fract(y * 0.5) == 0.5);
}
fn floor_div_f32(a: f32, b: f32) -> f32 { return floor(a / b); }
fn floor_div_i32(a: i32, b: i32) -> i32 {
  if b == 0 || b == -1 { return a * b; }
  return a / b - i32(a / b * b != a && (a < 0) != (b < 0));
}
