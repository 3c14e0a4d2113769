// The bidirectional GRU and LSTM, with torch.nn's equations and gate order.
//
// The input product is taken once for each distinct token. Texts are sorted by falling length and packed time
// step by time step, so the texts still running are always the first rows, and padding is never visited.
// The reverse direction reads each text from its end, and so has the same packing.
#pragma once

#include <numeric>

#include "training/cpu/batch.h"
#include "training/cpu/layers.h"

namespace dimkrum::training {

// One text at one time step. `input` and `gates` hold one block of `size` values for each gate.
template <class T>
struct CellRows {
  int64_t size;
  T* input;           // forward: the token's projection; backward: the sum of its gradients
  T* gates;           // the state's projection, then the gates' values, then that projection's gradient
  const T* previous;  // the hidden state that came in
  T* saved;           // one more value that the backward pass needs
  T* hidden;  // forward: the state that goes out; backward: its gradient, replaced by part of the previous one's
  T* cell;    // LSTM only: the cell state, or its gradient, carried from step to step
};

struct GruCell {
  static constexpr int kGates = 3;

  template <class T>
  static void forward(CellRows<T> at) {
    const int64_t n = at.size;
    for_each_piece<T>(n, [&](auto piece) DIMKRUM_INLINE_LAMBDA {
      const Vec<T> reset = sigmoid(piece.load(at.input) + piece.load(at.gates));
      const Vec<T> keep = sigmoid(piece.load(at.input + n) + piece.load(at.gates + n));
      const Vec<T> recalled = piece.load(at.gates + 2 * n);
      const Vec<T> candidate = hyperbolic_tangent(piece.load(at.input + 2 * n) + reset * recalled);
      piece.store(at.gates, reset);
      piece.store(at.gates + n, keep);
      piece.store(at.gates + 2 * n, candidate);
      piece.store(at.saved, recalled);
      piece.store(at.hidden, candidate + keep * (piece.load(at.previous) - candidate));
    });
  }

  template <class T>
  static void backward(CellRows<T> at) {
    const int64_t n = at.size;
    for_each_piece<T>(n, [&](auto piece) DIMKRUM_INLINE_LAMBDA {
      const Vec<T> reset = piece.load(at.gates), keep = piece.load(at.gates + n);
      const Vec<T> candidate = piece.load(at.gates + 2 * n), d_hidden = piece.load(at.hidden);
      const Vec<T> d_candidate = d_hidden * (1 - keep) * (1 - candidate * candidate);
      piece.store(at.gates, d_candidate * piece.load(at.saved) * reset * (1 - reset));
      piece.store(at.gates + n, d_hidden * (piece.load(at.previous) - candidate) * keep * (1 - keep));
      piece.store(at.gates + 2 * n, d_candidate * reset);
      piece.store(at.input + 2 * n, piece.load(at.input + 2 * n) + d_candidate);
      piece.store(at.hidden, d_hidden * keep);
    });
    add(at.input, at.gates, 2 * n);
  }
};

struct LstmCell {
  static constexpr int kGates = 4;

  template <class T>
  static void forward(CellRows<T> at) {
    const int64_t n = at.size;
    for_each_piece<T>(n, [&](auto piece) DIMKRUM_INLINE_LAMBDA {
      Vec<T> gates[kGates];
      unrolled<kGates>([&](int i) DIMKRUM_INLINE_LAMBDA {
        const Vec<T> sum = piece.load(at.input + i * n) + piece.load(at.gates + i * n);
        gates[i] = i == 2 ? hyperbolic_tangent(sum) : sigmoid(sum);
        piece.store(at.gates + i * n, gates[i]);
      });
      const auto [admit, keep, candidate, emit] = gates;
      const Vec<T> previous_cell = piece.load(at.cell), cell = keep * previous_cell + admit * candidate;
      piece.store(at.saved, previous_cell);
      piece.store(at.cell, cell);
      piece.store(at.hidden, emit * hyperbolic_tangent(cell));
    });
  }

  template <class T>
  static void backward(CellRows<T> at) {
    const int64_t n = at.size;
    for_each_piece<T>(n, [&](auto piece) DIMKRUM_INLINE_LAMBDA {
      const Vec<T> admit = piece.load(at.gates), keep = piece.load(at.gates + n);
      const Vec<T> candidate = piece.load(at.gates + 2 * n), emit = piece.load(at.gates + 3 * n);
      const Vec<T> previous_cell = piece.load(at.saved), d_hidden = piece.load(at.hidden);
      const Vec<T> squashed = hyperbolic_tangent(keep * previous_cell + admit * candidate);
      const Vec<T> d_cell = piece.load(at.cell) + d_hidden * emit * (1 - squashed * squashed);
      piece.store(at.gates, d_cell * candidate * admit * (1 - admit));
      piece.store(at.gates + n, d_cell * previous_cell * keep * (1 - keep));
      piece.store(at.gates + 2 * n, d_cell * admit * (1 - candidate * candidate));
      piece.store(at.gates + 3 * n, d_hidden * squashed * emit * (1 - emit));
      piece.store(at.cell, d_cell * keep);
      piece.store(at.hidden, Vec<T>{});
    });
    add(at.input, at.gates, kGates * n);
  }
};

struct Packing {
  std::vector<int64_t> examples;  // longest first
  std::vector<int64_t> lengths;   // of those; an empty text counts as one kPad
  std::vector<int64_t> starts;    // the first packed row of each time step, then the number of rows

  void plan(const Batch& batch) {
    examples.resize(batch.size());
    std::iota(examples.begin(), examples.end(), 0);
    std::stable_sort(examples.begin(), examples.end(),
                     [&](auto a, auto b) { return batch.lengths[a] > batch.lengths[b]; });
    lengths.clear();
    for (int64_t example : examples) lengths.push_back(max_of(batch.lengths[example], 1));
    starts.assign(1, 0);
    for (int64_t time = 0, count = batch.size(); time < lengths[0]; ++time) {
      while (lengths[count - 1] <= time) --count;
      starts.push_back(starts.back() + count);
    }
  }

  int64_t num_steps() const { return lengths[0]; }
  int64_t running(int64_t time) const { return starts[time + 1] - starts[time]; }
};

template <class T, class Cell>
class Direction {
 public:
  static Direction take(Coordinates<T>& flat, const Model& model, bool reversed) {
    const int64_t width = Cell::kGates * model.width;
    Parameter<T> input_weight(flat, width, model.embedding_dim), state_weight(flat, width, model.width);
    Bias<T> input_bias(flat, width), state_bias(flat, width);
    return Direction({std::move(input_weight), std::move(input_bias), model.in_16_bits},
                     {std::move(state_weight), std::move(state_bias), model.in_16_bits}, model.width, reversed);
  }

  void forward(const Batch& batch, const Packing& packing, const View<T>& embedded, const View<T>& features) {
    projected_.set_rows(embedded.rows);
    input_layer_.forward(embedded, projected_);
    for (Matrix<T>* packed : {&gates_, &previous_, &saved_}) packed->set_rows(packing.starts.back());
    for (Matrix<T>* carried : {&hidden_, &cell_}) {
      carried->set_rows(batch.size());
      carried->zero();
    }
    for (int64_t time = 0; time < packing.num_steps(); ++time) {
      const int64_t start = packing.starts[time], count = packing.running(time);
      const View<T> previous = previous_.slice(start, count);
      std::copy_n(hidden_.data, count * hidden_.stride, previous.data);
      if (time == 0) state_layer_.forward_bias(gates_.slice(start, count));
      else state_layer_.forward(previous, gates_.slice(start, count));
      for (int64_t i = 0; i < count; ++i) Cell::forward(rows(batch, packing, time, i));
    }
    for (int64_t i = 0; i < batch.size(); ++i)
      std::copy_n(hidden_[i], size_, features[packing.examples[i]] + first_feature());
  }

  void backward(const Adam<T>* adam, const Batch& batch, const Packing& packing, const View<T>& embedded,
                const View<T>& feature_gradient, const View<T>& embedded_gradient) {
    // From here on, projected_, hidden_ and cell_ hold gradients.
    projected_.zero();
    cell_.zero();
    for (int64_t i = 0; i < batch.size(); ++i) {
      std::copy_n(feature_gradient[packing.examples[i]] + first_feature(), size_, hidden_[i]);
    }
    for (int64_t time = packing.num_steps() - 1; time >= 0; --time) {
      const View<T> carried = hidden_.slice(0, packing.running(time));
      for (int64_t i = 0; i < carried.rows; ++i) Cell::backward(rows(batch, packing, time, i));
      if (time > 0) state_layer_.backward(gates_.slice(packing.starts[time], carried.rows), carried, carried);
    }
    state_layer_.learn(adam, previous_, gates_);
    input_layer_.backward(projected_, embedded_gradient, embedded_gradient);
    input_layer_.learn(adam, embedded, projected_);
  }

  void write_back() {
    input_layer_.write_back();
    state_layer_.write_back();
  }

 private:
  Direction(Linear<T> input_layer, Linear<T> state_layer, int64_t size, bool reversed)
      : input_layer_(std::move(input_layer)), state_layer_(std::move(state_layer)), size_(size), reversed_(reversed) {
    for (Matrix<T>* wide : {&projected_, &gates_}) *wide = Matrix<T>(0, Cell::kGates * size);
    for (Matrix<T>* narrow : {&previous_, &saved_, &hidden_, &cell_}) *narrow = Matrix<T>(0, size);
  }

  int64_t first_feature() const { return reversed_ ? size_ : 0; }

  CellRows<T> rows(const Batch& batch, const Packing& packing, int64_t time, int64_t i) const {
    const int32_t slot = batch.text(packing.examples[i])[reversed_ ? packing.lengths[i] - 1 - time : time];
    const int64_t row = packing.starts[time] + i;
    return {size_, projected_[slot], gates_[row], previous_[row], saved_[row], hidden_[i], cell_[i]};
  }

  Linear<T> input_layer_, state_layer_;
  int64_t size_;
  bool reversed_;
  Matrix<T> projected_;                 // by slot
  Matrix<T> gates_, previous_, saved_;  // by packed row
  Matrix<T> hidden_, cell_;             // by text, longest first
};

template <class T, class Cell>
class RecurrentEncoder {
 public:
  RecurrentEncoder(Coordinates<T>& flat, const Model& model)
      : num_features(2 * model.width),
        directions_{Direction<T, Cell>::take(flat, model, false), Direction<T, Cell>::take(flat, model, true)} {}

  const int64_t num_features;

  void forward(const Batch& batch, const View<T>& embedded, const View<T>& features) {
    packing_.plan(batch);
    for (auto& direction : directions_) direction.forward(batch, packing_, embedded, features);
  }

  void backward(const Adam<T>* adam, const Batch& batch, const View<T>& embedded, const View<T>& feature_gradient,
                const View<T>& embedded_gradient) {
    for (auto& direction : directions_) {
      direction.backward(adam, batch, packing_, embedded, feature_gradient, embedded_gradient);
    }
  }

  void write_back() {
    for (auto& direction : directions_) direction.write_back();
  }

 private:
  Direction<T, Cell> directions_[2];
  Packing packing_;
};

}  // namespace dimkrum::training
