// Adam as torch.optim defines it, with a client's constraints, and its idle steps in closed form.
#pragma once

#include "training/cpu/vector_math.h"
#include "training/training.h"

namespace dimkrum::training {

// As ADAM_BETAS and ADAM_EPSILON in settings.py.
constexpr double kBeta1 = 0.9, kBeta2 = 0.999, kEpsilon = 1e-8;

// The same place in each array that a step reads or writes. Arrays that a job does not use are null.
template <class T>
struct Coordinates {
  enum { kWeight, kFirstMoment, kSecondMoment, kNumWritten, kAnchor = kNumWritten, kRadius, kMask, kNumArrays };
  T* arrays[kNumArrays] = {};

  T* weights() const { return arrays[kWeight]; }

  Coordinates operator+(int64_t offset) const {
    Coordinates moved;
    for (int i = 0; i < kNumArrays; ++i) moved.arrays[i] = arrays[i] ? arrays[i] + offset : nullptr;
    return moved;
  }

  // Asks the cache for what a step will write.
  DIMKRUM_INLINE void prefetch(int64_t offset, int64_t count) const {
    for (int i = 0; i < kNumWritten; ++i) {
      for (int64_t done = 0; done < count; done += simd::kLineBytes / sizeof(T))
        __builtin_prefetch(arrays[i] + offset + done, 1);
    }
  }

  // Returns the next `count` coordinates, and moves past them.
  Coordinates take(int64_t count) { return std::exchange(*this, *this + count); }
};

template <class T>
class Adam {
  using At = Coordinates<T>;

 public:
  Adam(AdamTables tables, int64_t steps_taken, double penalty)
      : step(steps_taken), tables_(tables), penalty_slope_(2 * penalty) {}

  int64_t step;  // the one in progress, counted from 1

  // Updates one vector's worth of coordinates, given their gradient.
  struct Step {
    T size, correction, penalty_slope;

    template <class Piece>
    DIMKRUM_INLINE void operator()(const At& at, Piece piece, Vec<T> g) const {
      T *weight = at.weights(), *first = at.arrays[At::kFirstMoment], *second = at.arrays[At::kSecondMoment];
      const T *anchor = at.arrays[At::kAnchor], *radius = at.arrays[At::kRadius], *mask = at.arrays[At::kMask];
      Vec<T> w = piece.load(weight), m = piece.load(first), v = piece.load(second);
      if (anchor) g += penalty_slope * (w - piece.load(anchor));
      if (mask) g *= piece.load(mask);
      m += T(1 - kBeta1) * (g - m);
      v = T(kBeta2) * v + T(1 - kBeta2) * g * g;
      w -= size * m / (square_root(v) * correction + T(kEpsilon));
      if (radius) {
        const Vec<T> centre = piece.load(anchor), reach = piece.load(radius);
        w = min_of(centre + reach, max_of(centre - reach, w));
      }
      piece.store(weight, w);
      piece.store(first, m);
      piece.store(second, v);
    }
  };

  Step current() const { return step_at(step); }

  void update(const At& at, const T* gradient, int64_t count) const { update(at, gradient, count, step); }

  // Takes the steps after this one, up to and including `last`, with no gradient from the data.
  void idle_until(const At& at, int64_t count, int64_t last) const {
    if (at.arrays[At::kAnchor]) {  // a penalty or a box acts at every step, so none can be skipped
      for (int64_t t = step + 1; t <= last; ++t) update(at, nullptr, count, t);
    } else if (last > step) {
      skip(at, count, last);
    }
  }

 private:
  static T entry(const void* table, int64_t t) { return static_cast<const T*>(table)[t]; }

  Step step_at(int64_t t) const {
    return {entry(tables_.step_size, t), entry(tables_.root_correction, t), penalty_slope_};
  }

  void update(At at, const T* gradient, int64_t count, int64_t t) const {
    const Step take = step_at(t);
    for_each_piece<T>(
        count, [&](auto piece) DIMKRUM_INLINE_LAMBDA { take(at, piece, gradient ? piece.load(gradient) : Vec<T>{}); });
  }

  // How far a weight would fall if it had no gradient after step t. idle_adam.py derives the formula.
  struct Drift {
    T scale;
    const T* coefficients;
    int terms;

    DIMKRUM_INLINE Vec<T> operator()(Vec<T> m, Vec<T> root_v) const {
      const Vec<T> s = root_v * scale, r = 1 / (s + T(kEpsilon)), x = (s - T(kEpsilon)) * r;
      Vec<T> polynomial{};
      for (int power = terms - 1; power >= 0; --power) polynomial = polynomial * x + coefficients[power];
      return m * r * polynomial;
    }
  };

  Drift drift_after(int64_t t) const {
    const T* coefficients = static_cast<const T*>(tables_.drift_coefficients) + t * tables_.max_terms;
    return {entry(tables_.drift_scale, t), coefficients, tables_.drift_terms[t]};
  }

  void skip(const At& at, int64_t count, int64_t last) const {
    T *weight = at.weights(), *first = at.arrays[At::kFirstMoment], *second = at.arrays[At::kSecondMoment];
    const Drift now = drift_after(step), later = drift_after(last);
    const T decay1 = std::pow(kBeta1, last - step), decay2 = std::pow(kBeta2, last - step),
            root_decay2 = std::sqrt(decay2);
    for_each_piece<T>(count, [&](auto piece) DIMKRUM_INLINE_LAMBDA {
      const Vec<T> m = piece.load(first), v = piece.load(second), root_v = square_root(v);
      piece.store(weight, piece.load(weight) - (now(m, root_v) - later(m * decay1, root_v * root_decay2)));
      piece.store(first, m * decay1);
      piece.store(second, v * decay2);
    });
  }

  AdamTables tables_;
  T penalty_slope_;
};

}  // namespace dimkrum::training
