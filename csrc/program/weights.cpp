#include "program/weights.h"

#include <pthread.h>

#include <bit>
#include <map>
#include <set>
#include <unordered_map>

#include "program/plan.h"

namespace mg {

struct MadeWeights {
  struct Source {
    const Storage* storage;  // whose end empties all of this
    const std::byte* data;
    uint64_t changes;
  };
  std::vector<Source> sources;
  Ref<Storage> contents;
};

namespace {

// One lock serves all plans. A forked child may have inherited it taken.
std::mutex* made_mutex = new std::mutex;
[[maybe_unused]] const int renews_mutex =
    pthread_atfork(nullptr, nullptr, [] { made_mutex = new std::mutex; });

// What has been made of one storage. A plan that is no longer used must not keep that.
struct Dependents {
  ~Dependents() {
    const std::lock_guard lock(*made_mutex);
    for (const auto& each : all) {
      if (const auto made = each.lock()) *made = {};
    }
  }

  static void add(Storage& storage, const std::shared_ptr<MadeWeights>& made) {
    if (!storage.dependents) storage.dependents = std::make_shared<Dependents>();
    auto& all = static_cast<Dependents*>(storage.dependents.get())->all;
    std::erase_if(all, [&](const auto& each) { return each.expired() || each.lock() == made; });
    all.push_back(made);
  }

  std::vector<std::weak_ptr<MadeWeights>> all;
};

std::shared_ptr<MadeWeights> find_made(Key key) {
  static auto& known = *new std::unordered_map<Key, std::weak_ptr<MadeWeights>, Key::Hash>;
  if (std::has_single_bit(known.size()))
    std::erase_if(known, [](const auto& each) { return each.second.expired(); });
  std::weak_ptr<MadeWeights>& place = known[std::move(key)];
  std::shared_ptr<MadeWeights> made = place.lock();
  if (!made) place = made = std::make_shared<MadeWeights>();
  return made;
}

}  // namespace

struct PreparedWeights::Recipe {
  std::vector<GraphNode> nodes;
  std::map<int, Buffer> buffers;  // that they use
  std::vector<int> sources;       // among the inputs
  int result;
  Key key;  // of what they compute, whatever the numbers of the buffers
  mutable std::shared_ptr<MadeWeights> made;

  void add(const GraphNode& node, const Graph& graph, std::map<int, int>& numbers) {
    nodes.push_back(node);
    key.add(node.op), key.add(node.attrs);
    for (const auto* accesses : {&node.in, &node.out}) {
      for (const Access& a : *accesses) {
        key.add(a.buffer < 0 ? -1 : numbers.emplace(a.buffer, numbers.size()).first->second);
        if (a.buffer < 0) continue;
        key.add(a.layout, a.dtype), key.add(a.layout.offset);
        const Buffer& buffer = graph.buffers[a.buffer];
        if (!buffers.emplace(a.buffer, buffer).second) continue;
        if (buffer.input >= 0) sources.push_back(buffer.input);
        for (size_t i = 0; buffer.constant && i < buffer.bytes; ++i)
          key.add(int64_t(buffer.constant->data()[i]));
      }
    }
  }

  Ref<Storage> compute(const Tensors& inputs) const {
    std::map<int, Ref<Storage>> storages;
    for (const auto& [number, buffer] : buffers) {
      storages[number] = buffer.input >= 0 ? Storage::borrow({}, inputs[buffer.input]->data())
                         : buffer.constant ? buffer.constant->storage
                                           : Storage::allocate({}, buffer.bytes);
    }
    const auto tensors = [&](const std::vector<Access>& accesses) {
      Tensors all;
      for (const Access& a : accesses)
        all.push_back(a.buffer < 0 ? Tensor()
                                   : Tensor::make(a.layout, a.dtype, storages[a.buffer]));
      return all;
    };
    for (const GraphNode& node : nodes)
      launch(*node.op, tensors(node.in), node.attrs, tensors(node.out), {});
    return storages[result];
  }

  Ref<Storage> fetch(const Tensors& inputs) const {
    bool is_theirs = made && made->contents, is_current = is_theirs;
    for (size_t i = 0; is_theirs && i < sources.size(); ++i) {
      const Tensor& x = inputs[sources[i]];
      is_theirs =
          made->sources[i].storage == x->storage.get() && made->sources[i].data == x->data();
      is_current &= is_theirs && made->sources[i].changes == x->storage->changes();
    }
    if (is_current) return made->contents;
    if (!is_theirs) {
      Key whole = key;
      for (int i : sources) whole.add(inputs[i]->storage.get()), whole.add(inputs[i]->data());
      made = find_made(std::move(whole));
      if (made->contents) return fetch(inputs);
    }
    made->contents = {}, made->sources.clear();
    for (int i : sources) {
      Storage& storage = *inputs[i]->storage;
      made->sources.push_back({&storage, inputs[i]->data(), storage.changes()});
      Dependents::add(storage, made);
    }
    return made->contents = compute(inputs);
  }
};

PreparedWeights::PreparedWeights(Graph& graph) {
  if (std::ranges::none_of(graph.buffers, &Buffer::is_prepared)) return;
  std::vector<const GraphNode*> makers(graph.buffers.size());
  for (const GraphNode& node : graph.nodes) {
    for (const Access& a : node.out) makers[a.buffer] = &node;
  }
  for (int b = 0; b < graph.buffers.size(); ++b) {
    if (!graph.buffers[b].is_prepared || !makers[b]) continue;
    Recipe& recipe = recipes_.emplace_back();
    std::map<int, int> numbers = {{recipe.result = b, 0}};
    std::set<const GraphNode*> added;
    for (std::vector<const GraphNode*> waiting = {makers[b]}; !waiting.empty();) {
      const GraphNode& node = *waiting.back();
      const auto missing = std::ranges::find_if(node.in, [&](const Access& a) {
        return a.buffer >= 0 && makers[a.buffer] && !added.contains(makers[a.buffer]);
      });
      if (missing != node.in.end()) {
        waiting.push_back(makers[missing->buffer]);
      } else {
        recipe.add(node, graph, numbers), added.insert(&node), waiting.pop_back();
      }
    }
    buffers_.push_back(b);
  }
  const auto is_prepared = [&](const Access& a) { return graph.buffers[a.buffer].is_prepared; };
  drop_nodes(graph,
             [&](const GraphNode& node) { return std::ranges::any_of(node.out, is_prepared); });
  remove_dead_code(graph);
}

PreparedWeights::~PreparedWeights() = default;

void PreparedWeights::fetch(const Tensors& inputs, SmallVector<Ref<Storage>, 16>& contents) const {
  if (recipes_.empty()) return;
  const auto lock = locked(*made_mutex);
  const Scoped uninterrupted(leaves_lock_alone, true);
  for (const Recipe& recipe : recipes_) contents.push_back(recipe.fetch(inputs));
}

}  // namespace mg
