// The three jobs of training.h, for each encoder and precision.
//
// The embedding table is nine tenths of the weights, and a batch uses a few hundred of its rows. The round's
// batches are known, so a row that has just had its step is carried at once through its idle steps, up to its
// next use. Every row is then current whenever it is read, and the result is dense Adam's.
#include "training/training.h"

#include "training/cpu/convolution.h"
#include "training/cpu/recurrence.h"

namespace dimkrum::training {
namespace {

// Everything after the embedding table.
template <class T, class EncoderType>
class Network {
 public:
  using Value = T;

  Network(Coordinates<T> flat, const Model& model)
      : embedded(0, model.embedding_dim),
        embedded_gradient(0, model.embedding_dim),
        table_(flat.take(model.vocab_size * model.embedding_dim).weights()),
        encoder_(flat, model),
        head_(flat, model, encoder_.num_features),
        features_(0, encoder_.num_features),
        feature_gradient_(0, encoder_.num_features) {}

  Matrix<T> embedded, embedded_gradient;  // by slot

  void embed(const Batch& batch) {
    embedded.set_rows(batch.num_slots());
    for (int64_t slot = 1; slot < batch.num_slots(); ++slot) {  // slot 0 is never written, so it stays zero
      std::copy_n(table_ + batch.tokens[slot] * embedded.columns, embedded.columns, embedded[slot]);
    }
  }

  const View<T>& forward(const Batch& batch, Dropout dropout = {}) {
    features_.set_rows(batch.size());
    encoder_.forward(batch, embedded, features_);
    dropout.apply(features_);
    return head_.forward(features_);
  }

  // Fills embedded_gradient and, unless `adam` is null, updates the other weights.
  void step(const Adam<T>* adam, const Batch& batch, Dropout dropout = {}) {
    forward(batch, dropout);
    feature_gradient_.set_rows(batch.size());
    head_.backward(adam, features_, batch.labels, feature_gradient_);
    dropout.apply(feature_gradient_);
    embedded_gradient.set_rows(batch.num_slots());
    embedded_gradient.zero();
    encoder_.backward(adam, batch, embedded, feature_gradient_, embedded_gradient);
  }

  void write_back() {
    encoder_.write_back();
    head_.write_back();
  }

 private:
  const T* table_;
  EncoderType encoder_;
  Head<T> head_;
  Matrix<T> features_, feature_gradient_;
};

// For each use of a row, the batch that uses it next; the number of batches where none does.
struct RowUses {
  std::vector<int32_t> first;              // by token
  std::vector<std::vector<int32_t>> next;  // by batch, then slot

  RowUses(BatchReader& reader, int64_t vocab_size)
      : first(vocab_size, reader.num_batches()), next(reader.num_batches()) {
    for (int64_t index = reader.num_batches() - 1; index >= 0; --index) {
      for (int32_t token : reader.read(index).tokens) next[index].push_back(std::exchange(first[token], index));
    }
    first[kPad] = reader.num_batches();
  }
};

template <class T>
T* values(const void* address) {
  return static_cast<T*>(const_cast<void*>(address));
}

template <class Net, class T = typename Net::Value>
void train_with(const Model& model, const Examples& examples, const AdamTables& tables, const Client& client,
                double dropout, double penalty) {
  const int64_t dim = model.embedding_dim;
  const Coordinates<T> flat{{values<T>(client.update), values<T>(client.first_moment), values<T>(client.second_moment),
                             values<T>(client.anchor), values<T>(client.radius), values<T>(client.gradient_mask)}};
  // The update holds the client's whole weights until the end.
  const T* global = values<T>(model.weights);
  T* local = flat.weights();
  std::copy_n(global, model.num_weights, local);

  Net network(flat, model);
  Adam<T> adam(tables, client.steps_taken, penalty);
  BatchReader reader(examples, model.vocab_size);
  const RowUses uses(reader, model.vocab_size);
  for (int64_t token = 0; token < model.vocab_size; ++token) {
    adam.idle_until(flat + token * dim, dim, client.steps_taken + uses.first[token]);
  }
  for (int64_t index = 0; index < reader.num_batches(); ++index) {
    const Batch& batch = reader.read(index);
    ++adam.step;
    network.embed(batch);
    network.step(&adam, batch, {dropout, client.dropout_seed, uint64_t(index)});
    for (int64_t slot = 1; slot < batch.num_slots(); ++slot) {
      const Coordinates<T> row = flat + batch.tokens[slot] * dim;
      adam.update(row, network.embedded_gradient[slot], dim);
      adam.idle_until(row, dim, client.steps_taken + uses.next[index][slot]);
    }
  }
  network.write_back();
  for (int64_t i = 0; i < model.num_weights; ++i) local[i] -= global[i];
}

template <class Net, class T = typename Net::Value>
void evaluate_with(const Model& model, const Examples& examples, uintptr_t address) {
  T* out = reinterpret_cast<T*>(address);
  Net network({{values<T>(model.weights)}}, model);
  BatchReader reader(examples, model.vocab_size);
  for (int64_t index = 0; index < reader.num_batches(); ++index) {
    const Batch& batch = reader.read(index);
    network.embed(batch);
    const View<T>& logits = network.forward(batch);
    for (int64_t row = 0; row < logits.rows; ++row) out = std::copy_n(logits[row], logits.columns, out);
  }
}

template <class T>
T norm(const T* row, int64_t size) {
  return std::sqrt(std::inner_product(row, row + size, row, T{0}));
}

template <class Net, class T = typename Net::Value>
void tune_rows_with(const Model& model, const Examples& examples, const AdamTables& tables, const TunedRows& rows) {
  const int64_t dim = model.embedding_dim;
  std::vector<T> first_moment(rows.count * dim), second_moment(rows.count * dim), norms;
  const Coordinates<T> tuned{{values<T>(rows.values), first_moment.data(), second_moment.data()}};
  for (int64_t i = 0; i < rows.count; ++i) {
    std::copy_n(values<T>(model.weights) + rows.tokens[i] * dim, dim, tuned.weights() + i * dim);
    norms.push_back(norm(tuned.weights() + i * dim, dim));
  }

  Net network({{values<T>(model.weights)}}, model);
  Adam<T> adam(tables, 0, 0);
  BatchReader reader(examples, model.vocab_size);
  std::vector<int64_t> slots(rows.count);  // 0 where the batch does not use the row
  for (int64_t index = 0; index < reader.num_batches(); ++index) {
    const Batch& batch = reader.read(index);
    ++adam.step;
    network.embed(batch);
    for (int64_t i = 0; i < rows.count; ++i) {
      slots[i] = (std::find(batch.tokens.begin(), batch.tokens.end(), rows.tokens[i]) - batch.tokens.begin()) %
                 batch.num_slots();
      if (slots[i]) std::copy_n(tuned.weights() + i * dim, dim, network.embedded[slots[i]]);
    }
    network.step(nullptr, batch);
    for (int64_t i = 0; i < rows.count; ++i) {
      adam.update(tuned + i * dim, slots[i] ? network.embedded_gradient[slots[i]] : nullptr, dim);
      if (!rows.keep_norm) continue;
      T* row = tuned.weights() + i * dim;
      const T scale = norms[i] / max_of(norm(row, dim), T(1e-12));
      for (int64_t column = 0; column < dim; ++column) row[column] *= scale;
    }
  }
}

template <class Net>
struct Tag {
  using type = Net;
};

// Calls run(Tag<Network>) with the network that `model` describes.
template <class Run>
void dispatch(const Model& model, Run run) {
  [[maybe_unused]] const FlushSubnormals flush;
  const auto with_type = [&](auto zero) {
    using T = decltype(zero);
    switch (model.encoder) {
      case Encoder::kConvolution:
        return run(Tag<Network<T, ConvolutionEncoder<T>>>{});
      case Encoder::kGru:
        return run(Tag<Network<T, RecurrentEncoder<T, GruCell>>>{});
      case Encoder::kLstm:
        return run(Tag<Network<T, RecurrentEncoder<T, LstmCell>>>{});
    }
  };
  model.is_float64 ? with_type(double{}) : with_type(float{});
}

}  // namespace

bool offers_16_bits() { return has_fast_pairs(); }

void train(Model model, Examples examples, AdamTables tables, Client client, double dropout, double penalty) {
  dispatch(model, [&](auto tag) {
    train_with<typename decltype(tag)::type>(model, examples, tables, client, dropout, penalty);
  });
}

void evaluate(Model model, Examples examples, uintptr_t logits) {
  dispatch(model, [&](auto tag) { evaluate_with<typename decltype(tag)::type>(model, examples, logits); });
}

void tune_rows(Model model, Examples examples, AdamTables tables, TunedRows rows) {
  dispatch(model, [&](auto tag) { tune_rows_with<typename decltype(tag)::type>(model, examples, tables, rows); });
}

}  // namespace dimkrum::training
