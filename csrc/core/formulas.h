// The elementwise operations of floats that derive from the basic ones in ops/elementwise.cpp. This
// list is all that defines them. Whoever includes it first defines the kinds of rows it wants:
//
//   FORMULA(name, tags, parameters, value)   an operation, and a function that later rows may call
//   PART(name, parameters, value)            only such a function
//   TUNED(name, parameters, value)           a part for which the CPU has code of its own
//   GRADIENT(name, input, parameters, value) the gradient of a formula for one of its inputs
//
// A V is a vector on the CPU, a number on a GPU, and a tensor in ops/formulas.cpp. T is its
// element.
//
// A gradient takes the result's gradient, and then by name what it needs: inputs, or `result`. An
// input without a row has none, except that a formula is taken to be linear in a first input `g`.
// A formula with no row at all gives way to its value as tensor operations when it is on the tape.
// So does one without kStored in a saved model, and one without a rule of its own in ONNX. The
// value must then have the right gradient at kinks and at infinity too.

#ifndef PART
#define PART(...)
#endif
#ifndef TUNED
#define TUNED(...)
#endif
#ifndef GRADIENT
#define GRADIENT(...)
#endif

// clang-format off

// ---- Arithmetic ----

FORMULA(square, 0, (V x), x * x)
GRADIENT(square, x, (V d, V x), square_backward(d, x))
FORMULA(square_backward, 0, (V g, V x), g * x * 2)
GRADIENT(square_backward, x, (V d, V g), d * g * 2)

FORMULA(rsqrt, kUnary, (V x), 1 / sqrt(x))
GRADIENT(rsqrt, x, (V d, V result), rsqrt_backward(d, result))
FORMULA(rsqrt_backward, 0, (V g, V y), g / -2 * (y * y * y))
GRADIENT(rsqrt_backward, y, (V d, V g, V y), d * g * (y * y * -1.5))

FORMULA(pow_backward, 0, (V g, V x, V y), where(y == 0, 0, g * y * pow(x, y - 1)))

FORMULA(frac, 0, (V x), x - trunc(x))
GRADIENT(frac, x, (V d), d)

PART(at_least, (V x, V low), where((x < low) | (low != low), low, x))
PART(at_most, (V x, V high), where((x > high) | (high != high), high, x))
FORMULA(clamp, kStored, (V x, V low, V high), at_most(at_least(x, low), high))
GRADIENT(clamp, x, (V d, V x, V low, V high), where((low <= x) & (x <= high), d, 0))

// Starting at the nearer end makes the weights 0 and 1 exact.
FORMULA(lerp, kStored, (V a, V b, V w),
        where(w + w < 1, w, w - 1) * (b - a) + where(w + w < 1, a, b))
GRADIENT(lerp, a, (V d, V w), d * (1 - w))
GRADIENT(lerp, b, (V d, V w), d * w)
GRADIENT(lerp, w, (V d, V a, V b), d * (b - a))

// A product that is zero wherever the weight is, even if x is infinite or NaN.
FORMULA(weigh, kStored, (V weight, V x), where(weight == 0, 0, weight * x))
GRADIENT(weigh, weight, (V d, V weight, V x), d * slope_by_weight(weight, x))
GRADIENT(weigh, x, (V d, V weight), d * weight)

// A difference in which equal infinities make a tie, and not NaN.
FORMULA(excess, kStored, (V a, V b), where(a == b, 0, a - b))
GRADIENT(excess, a, (V d), d)
GRADIENT(excess, b, (V d), -d)

// No step overflows if y is a norm of x.
FORMULA(rescale, kStored, (V x, V y, V a), where(y == 0, 0, x / y * a))
GRADIENT(rescale, x, (V d, V y, V a), rescale(d, y, a))
GRADIENT(rescale, y, (V d, V x, V y, V a), rescale(summed_to(rescale(x, y, d), y, a), y, -a))
GRADIENT(rescale, a, (V d, V x, V y), rescale(x, y, d))

// ---- Activations made of straight lines ----

FORMULA(relu_backward, 0, (V g, V y), where(y <= 0, 0, g))
GRADIENT(relu_backward, y, (V), V())

FORMULA(relu6, kStored, (V x), where(x > 6, 6, where(x <= 0, 0, x)))
GRADIENT(relu6, x, (V d, V x), relu6_backward(d, x))
FORMULA(relu6_backward, 0, (V g, V x), where(x <= 0, 0, where(x >= 6, 0, g)))
GRADIENT(relu6_backward, x, (V d, V g), d * g * 0)

FORMULA(leaky_relu, kStored, (V x, V slope), where(x > 0, x, x * slope))
GRADIENT(leaky_relu, x, (V d, V x, V slope), leak(d, x, slope))
GRADIENT(leaky_relu, slope, (V d, V x), where(x > 0, 0, d * x))
FORMULA(leak, 0, (V g, V x, V slope), where(x > 0, g, g * slope))
GRADIENT(leak, slope, (V d, V g, V x), where(x > 0, 0, d * g))

// The gradients of these read the result, so x may be overwritten. The slope is positive.
FORMULA(relu6_in_place, 0, (V x), relu6(x))
GRADIENT(relu6_in_place, x, (V d, V result), relu6_backward(d, result))
FORMULA(leaky_relu_in_place, 0, (V x, V slope), leaky_relu(x, slope))
GRADIENT(leaky_relu_in_place, x, (V d, V result, V slope), leak(d, result, slope))

FORMULA(hardtanh, kStored, (V x, V limit), clamp(x, -limit, limit))
GRADIENT(hardtanh, x, (V d, V x, V limit), hardtanh_backward(d, x, limit))
FORMULA(hardtanh_backward, 0, (V g, V x, V limit), where(abs(x) >= limit, 0, g))
GRADIENT(hardtanh_backward, x, (V d, V g), d * g * 0)

FORMULA(hardsigmoid, kStored, (V x), relu6(x + 3) / 6)
GRADIENT(hardsigmoid, x, (V d, V x), hardsigmoid_backward(d, x))
FORMULA(hardsigmoid_backward, 0, (V g, V x), where(abs(x) >= 3, 0, g / 6))
GRADIENT(hardsigmoid_backward, x, (V d, V g), d * g * 0)

FORMULA(hardswish, kStored, (V x), x * hardsigmoid(x))
GRADIENT(hardswish, x, (V d, V x), hardswish_backward(d, x))
FORMULA(hardswish_backward, 0, (V g, V x),
        where(x <= -3, 0, where(x >= 3, g, g * ((x + x + 3) / 6))))
GRADIENT(hardswish_backward, x, (V d, V g, V x), where(abs(x) < 3, d * g * (1.0 / 3), 0))

// ---- Smooth activations ----

FORMULA(tanh_backward, 0, (V g, V y), g * (1 - y * y))
GRADIENT(tanh_backward, y, (V d, V g, V y), tanh_bend(d, g, y))
FORMULA(tanh_bend, 0, (V g, V a, V y), g * a * y * -2)
GRADIENT(tanh_bend, a, (V d, V g, V y), tanh_bend(d, g, y))
GRADIENT(tanh_bend, y, (V d, V g, V a), tanh_bend(d, g, a))

FORMULA(sigmoid_backward, 0, (V g, V y), g * (1 - y) * y)
GRADIENT(sigmoid_backward, y, (V d, V g, V y), d * g * (1 - 2 * y))

FORMULA(gate, 0, (V g, V v), g * sigmoid(v))
GRADIENT(gate, v, (V d, V g, V v), gate_backward(d, g, v))
PART(logistic_bell, (V e), e / ((e + 1) * (e + 1)))
FORMULA(gate_backward, 0, (V g, V a, V v), g * (a * logistic_bell(exp(-abs(v)))))
GRADIENT(gate_backward, a, (V d, V g, V v), gate_backward(d, g, v))
GRADIENT(gate_backward, v, (V d, V g, V a, V v), gate_backward(d, g * a * tanh(v / -2), v))

// The derivative of x * sigmoid(v), given that sigmoid and x * dv/dx.
PART(gated_slope, (V open, V scaled), open * ((1 - open) * scaled + 1))

FORMULA(silu, kStored, (V x), x * sigmoid(x))
GRADIENT(silu, x, (V d, V x), silu_backward(d, x))
FORMULA(silu_backward, 0, (V g, V x), g * gated_slope(sigmoid(x), x))
GRADIENT(silu_backward, x, (V d, V g, V x), d * g * gated_curvature(x, x, 1, 0))

TUNED(normal_cdf, (V x), erfc(x * T(-0.70710678118654752)) / 2)
TUNED(gelu_slope, (V x), normal_cdf(x) + x * (exp(x * x / -2) * T(0.39894228040143268)))
FORMULA(gelu, kStored, (V x), x * normal_cdf(x))
GRADIENT(gelu, x, (V d, V x), gelu_backward(d, x))
FORMULA(gelu_backward, 0, (V g, V x), g * gelu_slope(x))
GRADIENT(gelu_backward, x, (V d, V g, V x),
         d * g * (exp(x * x / -2) * (2 - x * x) * 0.39894228040143268))

PART(gelu_gate, (V square), (square * T(0.044715) + 1) * T(1.5957691216057307))
FORMULA(gelu_tanh, kStored, (V x), x * sigmoid(x * gelu_gate(x * x)))
GRADIENT(gelu_tanh, x, (V d, V x), gelu_tanh_backward(d, x))
FORMULA(gelu_tanh_backward, 0, (V g, V x),
        g * gated_slope(sigmoid(x * gelu_gate(x * x)), x * gelu_gate(3 * x * x)))
GRADIENT(gelu_tanh_backward, x, (V d, V g, V x),
         d * g * gated_curvature(x, x * gelu_gate(x * x), gelu_gate(3 * x * x),
                                 x * (6 * 0.044715 * 1.5957691216057307)))

FORMULA(elu, kStored, (V x, V alpha), where(x > 0, x, expm1(x) * alpha))
GRADIENT(elu, x, (V d, V x, V alpha), elu_backward(d, x, alpha))
FORMULA(elu_backward, 0, (V g, V x, V alpha), where(x > 0, g, g * alpha * exp(x)))
GRADIENT(elu_backward, x, (V d, V g, V x, V alpha),
         d * g * (alpha * exp(where(x > 0, -INFINITY, x))))

FORMULA(celu, kStored, (V x, V alpha), where(x > 0, x, expm1(x / alpha) * alpha))
GRADIENT(celu, x, (V d, V x, V alpha), celu_backward(d, x, alpha))
FORMULA(celu_backward, 0, (V g, V x, V alpha), where(x > 0, g, g * exp(x / alpha)))
GRADIENT(celu_backward, x, (V d, V g, V x, V alpha),
         d * g * where(x > 0, 0, exp(where(x > 0, 0, x) / alpha) / alpha))

// What a softplus has beyond its straight lines.
TUNED(logistic_tail, (V x), log1p(exp(-abs(x))))
FORMULA(softplus, kStored, (V x, V threshold),
        where(x > threshold, x, where(x > 0, x, 0) + logistic_tail(x)))
GRADIENT(softplus, x, (V d, V x, V threshold), softplus_backward(d, x, threshold))
FORMULA(softplus_backward, 0, (V g, V x, V threshold), where(x > threshold, g, g * sigmoid(x)))
GRADIENT(softplus_backward, x, (V d, V g, V x, V threshold),
         d * g * where(x > threshold, 0, sigmoid(x) * sigmoid(-x)))

FORMULA(logaddexp, kStored, (V a, V b), where(a > b, a, b) + logistic_tail(excess(a, b)))
GRADIENT(logaddexp, a, (V d, V a, V b), gate(d, excess(a, b)))
GRADIENT(logaddexp, b, (V d, V a, V b), gate(d, excess(b, a)))

// ---- Losses ----

PART(huber_area, (V x, V near), near * (x - near / 2))
FORMULA(huber, 0, (V x, V delta), huber_area(x, clamp(x, -delta, delta)))
GRADIENT(huber, x, (V d, V x, V delta), d * clamp(x, -delta, delta))

FORMULA(logistic_loss, kStored, (V x, V target),
        weigh(where(x < 0, -target, 1 - target), x) + logistic_tail(x))
GRADIENT(logistic_loss, x, (V d, V x, V target), logistic_loss_backward(d, x, target))
GRADIENT(logistic_loss, target, (V d, V x, V target),
         weigh(-d, slope_by_weight(where(x > 0, target - 1, target), x)))
PART(logistic_miss, (V x, V target, V tail), where(x < 0, tail - target, (1 - target) - tail))
FORMULA(logistic_loss_backward, 0, (V g, V x, V target),
        g * logistic_miss(x, target, sigmoid(-abs(x))))
GRADIENT(logistic_loss_backward, x, (V d, V g, V x), d * g * (sigmoid(x) * sigmoid(-x)))
GRADIENT(logistic_loss_backward, target, (V d, V g), -d * g)

// clang-format on

#undef FORMULA
#undef PART
#undef TUNED
#undef GRADIENT
