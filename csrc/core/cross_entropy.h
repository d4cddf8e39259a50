// Capped cross-entropy and its gradient. A "pixel" is one vector of class logits z with its label;
// in classification each example is one pixel.
#pragma once

#include "core/layout.h"
#include "core/math.h"

namespace sat {

// Reductions over a pixel's classes, with e[c] = exp(z[c] - max).
template <class A>
struct ClassSums {
  A max;
  A others;  // of e[c] without the label's, so that 1 - p[label] needs no subtraction
  A spread;  // of weight[c] * (max - z[c]); read only with label smoothing
  A weight;  // of weight[c]; read only with label smoothing
};

template <class A>
struct PixelLoss {
  A loss;
  A scale, shift;  // the gradient of a class other than the label's: see class_gradient
  A label_gradient;
};

// A pixel that is ignored or capped has a scale of 0, and no gradient even from NaN logits.
template <class A>
SAT_HD A class_gradient(A e, A weight, A scale, A shift) {
  return (scale == 0 ? A(0) : e * scale) - weight * shift;
}

// Stand for labels that name no class.
constexpr int kIgnored = -1, kInvalid = -2;

struct LossOptions {
  int classes = 0;
  int64_t ignore_index = 0;
  double hard = 1, soft = 0;  // label smoothing: the label's own share, and every class's

  SAT_HD int classify(int64_t label) const {
    if (label == ignore_index) return kIgnored;
    return label >= 0 && label < classes ? static_cast<int>(label) : kInvalid;
  }
};

// Free of branches, to be vectorised.
template <class A>
SAT_HD PixelLoss<A> pixel_loss(ClassSums<A> sums, int label, A z_label, A label_weight, A cap,
                               A upstream, A hard, A soft) {
  const A e_label = exp_nonpositive(z_label - sums.max);
  const A inverse = 1 / (sums.others + e_label);
  const A log_total = log1p_nonnegative(sums.others + (e_label - 1));
  const A plain = log_total + (sums.max - z_label);
  const A smooth = soft > 0 ? soft * (sums.weight * log_total + sums.spread) : A(0);
  const A on_label = hard * label_weight, on_all = soft * sums.weight;

  // The cap looks at the plain loss: the smoothed one also grows with a correct model's confidence.
  const bool capped = plain > cap, live = !capped & (label >= 0);
  const A loss = capped ? label_weight * cap : on_label * plain + smooth;
  const A label_gradient =
      (on_all * e_label - on_label * sums.others) * inverse - soft * label_weight;
  return {label >= 0 ? loss : (label == kIgnored ? A(0) : A(NAN)),
          live ? upstream * (on_label + on_all) * inverse : A(0), live ? upstream * soft : A(0),
          live ? upstream * label_gradient : A(0)};
}

// Checked arguments, ready for any device. A plan without rows has nothing to do.
struct LossPlan : LossOptions {
  int64_t rows = 0, positions = 0;
  Operand logits, grad;  // of class 0; grad is absent when only the loss is wanted
  int64_t logits_class_stride = 0, grad_class_stride = 0;
  Operand loss, target, cap, upstream;
  const void* weight = nullptr;  // dense, in the loss's type
};

LossPlan plan_cross_entropy(const View& loss, const View& grad, const View& logits,
                            const View& target, const View& cap, const View& weight,
                            const View& upstream, int64_t ignore_index, double smoothing);

namespace cpu {
void run(const LossPlan& plan);
}
namespace cuda {
void run(const LossPlan& plan, void* stream);
}

}  // namespace sat
