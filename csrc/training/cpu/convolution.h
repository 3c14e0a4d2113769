// TextCNN's convolutions, max-pool and ReLU.
//
// Forward: one product gives every tap of every filter on every distinct token. A window's response is then
// a sum of looked-up rows, pooled as it is formed. All-pad windows are identical, so only the first is visited.
// Backward: only the winning window of each (text, filter) has a gradient, and only if ReLU and dropout let it
// through. A tap's gradient goes from the registers into Adam, and is never stored.
#pragma once

#include <limits>

#include "training/cpu/batch.h"
#include "training/cpu/layers.h"

namespace dimkrum::training {

// Applies a panel of filter taps to a batch's embedded tokens, in 16 bits if the model asks for that.
template <class T>
class Projector {
 public:
  static constexpr int64_t kPanelFilters = kTileVectors * kLanes<T>;

  explicit Projector(const Model& model)
      : responses(0, kPanelFilters),
        in_pairs_(model.in_16_bits),
        paired_tokens_(Paired<T>::by_rows(model.embedding_dim)),
        paired_taps_(kPanelFilters, model.embedding_dim),
        panel_(model.embedding_dim, kPanelFilters) {
    responses.stride = kPanelFilters;  // rows are looked up at random, so none may straddle a further cache line
  }

  Matrix<T> responses;  // by tap, then slot

  void set_tokens(const View<T>& embedded) {
    tokens_ = embedded;
    if (in_pairs_) paired_tokens_.round_rows(embedded);
  }

  // Fills the responses of the first `num_slots` tokens to one tap of each filter.
  void project(const View<T>& taps, int64_t tap, int64_t num_slots) {
    const View<T> out{responses[tap * tokens_.rows], num_slots, taps.rows, responses.stride};
    if (in_pairs_) {
      paired_taps_.round(taps);
      return multiply(paired_tokens_, paired_taps_.paired(), out);
    }
    transpose(taps, panel_);
    multiply(tokens_, panel_, out);
  }

 private:
  bool in_pairs_;
  View<T> tokens_;
  Paired<T> paired_tokens_;
  PairedTranspose<T> paired_taps_;
  Matrix<T> panel_;
};

// The filters of one window size. Their features start at `first_feature`.
template <class T>
class Convolution {
 public:
  Convolution(Coordinates<T>& flat, const Model& model, int64_t taps, int64_t first_feature)
      : taps_(taps),
        filters_(model.width),
        first_feature_(first_feature),
        weight_(flat, filters_, model.embedding_dim, taps),
        bias_(flat, filters_),
        winners_(0, filters_) {}

  void forward(const Batch& batch, Projector<T>& projector, const View<T>& features) {
    const View<T>& weights = weight_.values();
    winners_.set_rows(batch.size());
    Matrix<T>& responses = projector.responses;
    responses.set_rows(taps_ * batch.num_slots());
    for_each_panel<kTileVectors>(winners_, [&](int64_t first, auto vectors) {
      const int64_t count = min_of(kPanelFilters, filters_ - first);
      for (int64_t tap = 0; tap < taps_; ++tap) {
        // No window starts before its text, so a tap never meets the tokens of earlier positions.
        const View<T> taps{weights[first * taps_ + tap], count, weights.columns, taps_ * weights.stride};
        projector.project(taps, tap, batch.slots_from[tap]);
      }
      for (int64_t example = 0; example < batch.size(); ++example) {
        pool<decltype(vectors)::value>(batch, example, responses, first, count, features[example] + first_feature_);
      }
    });
  }

  void backward(const Adam<T>* adam, const Batch& batch, const View<T>& embedded, const View<T>& feature_gradient,
                const View<T>& embedded_gradient) {
    windows_.resize(batch.size());
    inputs_.resize(batch.size());
    for (int64_t filter = 0; filter < filters_; ++filter) {
      // Both lists are filtered without branches, which would be unpredictable.
      int64_t num_windows = 0;
      for (int64_t example = 0; example < batch.size(); ++example) {
        const T gradient = feature_gradient[example][first_feature_ + filter];
        windows_[num_windows] = {batch.text(example) + int64_t(winners_[example][filter]), gradient};
        num_windows += gradient != 0;
      }
      for (int64_t tap = 0; tap < taps_; ++tap) {
        int64_t num_inputs = 0;
        for (int64_t i = 0; i < num_windows; ++i) {
          inputs_[num_inputs] = {windows_[i].slots[tap] * embedded.stride, windows_[i].gradient};
          num_inputs += windows_[i].slots[tap] != 0;
        }
        for_each_panel<kBackwardVectors>(embedded, [&](int64_t column, auto vectors) DIMKRUM_INLINE_LAMBDA {
          backward_tap<decltype(vectors)::value>(adam, num_inputs, filter * taps_ + tap, column, embedded,
                                                 embedded_gradient);
        });
      }
    }
    if (adam) bias_.learn(*adam, feature_gradient, first_feature_);
  }

  void write_back() {
    weight_.write_back();
    bias_.write_back();
  }

 private:
  static constexpr int64_t kPanelFilters = Projector<T>::kPanelFilters;
  // The weights and their gradient both stay in registers.
  static constexpr int kBackwardVectors = simd::kBytes == 64 ? 10 : 6;
  // The responses of a large batch outgrow the L2 cache, and the processor cannot guess which come next.
  static constexpr int64_t kPositionsAhead = 16;

  struct Window {
    const int32_t* slots;
    T gradient;
  };

  // The token under one tap of a window.
  struct Input {
    int64_t offset;  // of its row, among the embedded tokens and their gradients
    T gradient;
  };

  template <int Vectors>
  void pool(const Batch& batch, int64_t example, const View<T>& responses, int64_t first, int64_t count, T* features) {
    const int32_t* text = batch.text(example);
    const int64_t last_position = min_of<int64_t>(batch.lengths[example], batch.padded_length - taps_);
    const int64_t num_slots = batch.num_slots();
    Vec<T> best[Vectors], winner[Vectors] = {};
    unrolled<Vectors>([&](int i) DIMKRUM_INLINE_LAMBDA { best[i] = broadcast(-std::numeric_limits<T>::infinity()); });
    for (int64_t position = 0; position <= last_position; ++position) {
      Vec<T> sum[Vectors] = {};
      const int32_t* coming = text + min_of(position + kPositionsAhead, last_position);
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const T* response = responses[tap * num_slots + text[position + tap]];
        __builtin_prefetch(responses[tap * num_slots + coming[tap]]);
        unrolled<Vectors>([&](int i) DIMKRUM_INLINE_LAMBDA { sum[i] += load(response + i * kLanes<T>); });
      }
      unrolled<Vectors>([&](int i) DIMKRUM_INLINE_LAMBDA {
        winner[i] = sum[i] > best[i] ? broadcast(T(position)) : winner[i];
        best[i] = max_of(sum[i], best[i]);
      });
    }
    T pooled[kPanelFilters];
    unrolled<Vectors>([&](int i) DIMKRUM_INLINE_LAMBDA {
      store(winners_[example] + first + i * kLanes<T>, winner[i]);
      store(pooled + i * kLanes<T>, max_of(Vec<T>{}, best[i] + load(bias_.values().data + first + i * kLanes<T>)));
    });
    std::copy_n(pooled, count, features + first);
  }

  template <int Vectors>
  DIMKRUM_INLINE void backward_tap(const Adam<T>* adam, int64_t num_inputs, int64_t row, int64_t column,
                                   View<T> embedded, View<T> embedded_gradient) {
    const int64_t stride = weight_.values().stride, offset = row * stride + column;
    const Coordinates<T> at = weight_.coordinates();
    Vec<T> weight[Vectors], sum[Vectors] = {};
    unrolled<Vectors>([&](int i) DIMKRUM_INLINE_LAMBDA { weight[i] = load(at.weights() + offset + i * kLanes<T>); });
    if (adam && row + 1 < filters_ * taps_) at.prefetch(offset + stride, Vectors * kLanes<T>);
    for (const Input *next = inputs_.data(), *end = next + num_inputs; next < end; ++next) {
      const T gradient = next->gradient;
      const T* input = embedded.data + next->offset + column;
      T* input_gradient = embedded_gradient.data + next->offset + column;
      unrolled<Vectors>([&](int i) DIMKRUM_INLINE_LAMBDA {
        sum[i] += gradient * load(input + i * kLanes<T>);
        store(input_gradient + i * kLanes<T>, load(input_gradient + i * kLanes<T>) + gradient * weight[i]);
      });
    }
    if (!adam) return;
    const auto take = adam->current();
    unrolled<Vectors>([&](int i) DIMKRUM_INLINE_LAMBDA { take(at, WholePiece<T>{offset + i * kLanes<T>}, sum[i]); });
  }

  int64_t taps_, filters_, first_feature_;
  Parameter<T> weight_;
  Bias<T> bias_;
  Matrix<T> winners_;  // positions, as T so that they share lanes with responses
  std::vector<Window> windows_;
  std::vector<Input> inputs_;
};

template <class T>
class ConvolutionEncoder {
 public:
  ConvolutionEncoder(Coordinates<T>& flat, const Model& model)
      : num_features(model.width * model.num_windows), projector_(model) {
    for (int64_t i = 0; i < model.num_windows; ++i)
      layers_.emplace_back(flat, model, model.windows[i], i * model.width);
  }

  const int64_t num_features;

  void forward(const Batch& batch, const View<T>& embedded, const View<T>& features) {
    features_ = features;
    projector_.set_tokens(embedded);
    for (auto& layer : layers_) layer.forward(batch, projector_, features);
  }

  void backward(const Adam<T>* adam, const Batch& batch, const View<T>& embedded, const View<T>& feature_gradient,
                const View<T>& embedded_gradient) {
    relu_backward(features_, feature_gradient);  // dropout has since scaled the features, which keeps their signs
    for (auto& layer : layers_) layer.backward(adam, batch, embedded, feature_gradient, embedded_gradient);
  }

  void write_back() {
    for (auto& layer : layers_) layer.write_back();
  }

 private:
  std::vector<Convolution<T>> layers_;
  Projector<T> projector_;
  View<T> features_;
};

}  // namespace dimkrum::training
