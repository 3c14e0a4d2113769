// Dense parameters, the linear layer, and the classifier head that all the text models share.
//
// A layer takes its tensors off the front of the flat vectors when it is built, so members are declared in
// state-dict order. Backward passes apply Adam as they go; with a null `adam` they only pass gradients on.
#pragma once

#include <optional>

#include "training/cpu/adam.h"
#include "training/cpu/paired.h"

namespace dimkrum::training {

// A padded working copy of a (rows, columns, taps) tensor, held as (rows * taps, columns).
template <class T>
class Parameter {
  using At = Coordinates<T>;

 public:
  Parameter(At& flat, int64_t rows, int64_t columns, int64_t taps = 1)
      : home_(flat.take(rows * columns * taps)), taps_(taps) {
    for (int i = 0; i < At::kNumArrays; ++i) {
      if (!home_.arrays[i]) continue;
      copies_[i] = Matrix<T>(rows * taps, columns);
      working_.arrays[i] = copies_[i].data;
      for_each_value(i, [](const T& home, T& copy) { copy = home; });
    }
  }

  const View<T>& values() const { return copies_[At::kWeight]; }
  const At& coordinates() const { return working_; }

  // Padding has no gradient, so it stays zero.
  void update(const Adam<T>& adam, int64_t first_row, const View<T>& gradient) {
    adam.update(working_ + first_row * gradient.stride, gradient.data, gradient.rows * gradient.stride);
  }

  void write_back() {
    for (int i = 0; i < At::kNumWritten; ++i) for_each_value(i, [](T& home, const T& copy) { home = copy; });
  }

 private:
  template <class Visit>
  void for_each_value(int array, Visit visit) {
    const View<T> copy = copies_[array];
    for (int64_t row = 0; row < copy.rows; ++row) {
      T* home = home_.arrays[array] + row / taps_ * taps_ * copy.columns + row % taps_;
      for (int64_t column = 0; column < copy.columns; ++column) visit(home[column * taps_], copy[row][column]);
    }
  }

  At home_, working_;
  int64_t taps_;
  Matrix<T> copies_[At::kNumArrays];
};

template <class T>
class Bias : public Parameter<T> {
 public:
  Bias(Coordinates<T>& flat, int64_t size) : Parameter<T>(flat, 1, size), gradient_(1, size) {}

  // Sums the rows of `output_gradient`, from `first_column` on.
  void learn(const Adam<T>& adam, const View<T>& output_gradient, int64_t first_column = 0) {
    gradient_.zero();
    T* total = gradient_.data;
    for (int64_t row = 0; row < output_gradient.rows; ++row)
      add(total, output_gradient[row] + first_column, gradient_.columns);
    this->update(adam, 0, gradient_);
  }

 private:
  Matrix<T> gradient_;
};

// The operands of a linear layer's three products, in 16 bits.
template <class T>
struct PairedOperands {
  PairedOperands(int64_t inputs, int64_t outputs)
      : transposed_weight(outputs, inputs),
        weight(Paired<T>::by_columns(inputs)),
        input_rows(Paired<T>::by_rows(inputs)),
        input_columns(Paired<T>::by_columns(inputs)),
        gradient_rows(Paired<T>::by_rows(outputs)),
        gradient_columns(Paired<T>::by_columns(outputs)) {}

  PairedTranspose<T> transposed_weight;
  Paired<T> weight, input_rows, input_columns, gradient_rows, gradient_columns;
};

template <class T>
class Linear {
 public:
  Linear(Parameter<T> weight, Bias<T> bias, bool in_16_bits = false)
      : weight_(std::move(weight)), bias_(std::move(bias)), gradient_(0, weight_.values().columns) {
    const int64_t inputs = weight_.values().columns, outputs = weight_.values().rows;
    if (in_16_bits) paired_.emplace(inputs, outputs);
    else transposed_ = Matrix<T>(inputs, outputs);
    prepare_weight();
  }

  static Linear take(Coordinates<T>& flat, int64_t inputs, int64_t outputs) {
    return {Parameter<T>(flat, outputs, inputs), Bias<T>(flat, outputs)};  // braces evaluate in order
  }

  void forward(const View<T>& input, const View<T>& output) {
    const View<T> bias{bias_.values().data};
    if (!paired_) return multiply(input, transposed_, output, bias);
    paired_->input_rows.round_rows(input);
    multiply(paired_->input_rows, paired_->transposed_weight.paired(), output, bias);
  }

  // For an input of zeros.
  void forward_bias(const View<T>& output) const {
    for (int64_t row = 0; row < output.rows; ++row) std::copy_n(bias_.values().data, output.columns, output[row]);
  }

  // Writes the input's gradient, or adds it to `start`.
  void backward(const View<T>& output_gradient, const View<T>& input_gradient, View<T> start = {}) {
    if (!paired_) return multiply(output_gradient, weight_.values(), input_gradient, start);
    paired_->gradient_rows.round_rows(output_gradient);
    multiply(paired_->gradient_rows, paired_->weight, input_gradient, start);
  }

  void learn(const Adam<T>* adam, const View<T>& input, const View<T>& output_gradient) {
    if (!adam) return;
    if (paired_) paired_->input_columns.round_columns(input), paired_->gradient_columns.round_columns(output_gradient);
    // In blocks, so that each gradient is used while it is in the cache.
    for (int64_t first = 0; first < output_gradient.columns; first += kLearnBlock) {
      gradient_.set_rows(min_of(kLearnBlock, output_gradient.columns - first));
      const View<T> block{output_gradient.data + first, output_gradient.rows, gradient_.rows, output_gradient.stride};
      if (paired_) multiply<true>(paired_->gradient_columns, paired_->input_columns, gradient_, {}, first);
      else multiply<true>(block, input, gradient_);
      weight_.update(*adam, first, gradient_);
    }
    bias_.learn(*adam, output_gradient);
    prepare_weight();
  }

  void write_back() {
    weight_.write_back();
    bias_.write_back();
  }

 private:
  static constexpr int64_t kLearnBlock = 16 * kTileRows;

  void prepare_weight() {
    if (!paired_) return transpose(weight_.values(), transposed_);
    paired_->transposed_weight.round(weight_.values());
    paired_->weight.round_columns(weight_.values());
  }

  Parameter<T> weight_;
  Bias<T> bias_;
  Matrix<T> transposed_, gradient_;
  std::optional<PairedOperands<T>> paired_;
};

template <class T>
void relu(const View<T>& matrix) {
  for (int64_t i = 0; i < matrix.rows * matrix.stride; ++i) matrix.data[i] = max_of(T{0}, matrix.data[i]);
}

template <class T>
void relu_backward(const View<T>& output, const View<T>& gradient) {
  for (int64_t i = 0; i < output.rows * output.stride; ++i)
    gradient.data[i] = output.data[i] > 0 ? gradient.data[i] : 0;
}

// A mask that depends on the seed and the step alone, so the backward pass draws it again.
struct Dropout {
  double probability = 0;
  uint64_t seed = 0, step = 0;

  template <class T>
  void apply(const View<T>& matrix) const {
    if (probability == 0) return;
    const uint64_t threshold = probability * 0x1p32, stream = mix(seed << 32 | step);
    const T scale = probability < 1 ? 1 / (1 - probability) : 0;
    for (int64_t row = 0, columns = matrix.columns; row < matrix.rows; ++row) {
      T* values = matrix[row];
      for (int64_t column = 0; column < columns; ++column) {
        values[column] *= mix(stream + row * columns + column) >> 32 >= threshold ? scale : 0;
      }
    }
  }

  // SplitMix64's output for a counter.
  static uint64_t mix(uint64_t x) {
    x *= 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }
};

// The head after its dropout: an optional hidden layer, the output layer, and the mean cross-entropy.
template <class T>
class Head {
 public:
  Head(Coordinates<T>& flat, const Model& model, int64_t num_features)
      : hidden_(model.hidden ? std::optional(Linear<T>::take(flat, num_features, model.hidden)) : std::nullopt),
        output_(Linear<T>::take(flat, model.hidden ? model.hidden : num_features, model.num_classes)),
        activations_(0, model.hidden),
        activation_gradient_(0, model.hidden),
        logits_(0, model.num_classes) {}

  const View<T>& forward(const View<T>& features) {
    logits_.set_rows(features.rows);
    if (hidden_) {
      activations_.set_rows(features.rows);
      hidden_->forward(features, activations_);
      relu(activations_);
    }
    output_.forward(hidden_ ? activations_ : features, logits_);
    return logits_;
  }

  void backward(const Adam<T>* adam, const View<T>& features, const int64_t* labels, const View<T>& feature_gradient) {
    const View<T>& logit_gradient = cross_entropy_backward(labels);
    if (!hidden_) {
      output_.backward(logit_gradient, feature_gradient);
      return output_.learn(adam, features, logit_gradient);
    }
    activation_gradient_.set_rows(features.rows);
    output_.backward(logit_gradient, activation_gradient_);
    output_.learn(adam, activations_, logit_gradient);
    relu_backward(activations_, activation_gradient_);
    hidden_->backward(activation_gradient_, feature_gradient);
    hidden_->learn(adam, features, activation_gradient_);
  }

  void write_back() {
    if (hidden_) hidden_->write_back();
    output_.write_back();
  }

 private:
  // Overwrites the logits with their gradient.
  const View<T>& cross_entropy_backward(const int64_t* labels) {
    for (int64_t row = 0; row < logits_.rows; ++row) {
      T* values = logits_[row];
      const T largest = *std::max_element(values, values + logits_.columns);
      T total = 0;
      for (int64_t c = 0; c < logits_.columns; ++c) total += values[c] = std::exp(values[c] - largest);
      for (int64_t c = 0; c < logits_.columns; ++c) values[c] = (values[c] / total - (c == labels[row])) / logits_.rows;
    }
    return logits_;
  }

  std::optional<Linear<T>> hidden_;
  Linear<T> output_;
  Matrix<T> activations_, activation_gradient_, logits_;
};

}  // namespace dimkrum::training
