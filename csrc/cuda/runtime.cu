#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "core/context.h"
#include "core/gpu.h"
#include "core/host_call.h"
#include "cuda/copies.h"
#include "cuda/launch.h"

namespace mg::cuda {
namespace {

// Other libraries share the thread's current device, so it is put back.
class DeviceScope {
 public:
  explicit DeviceScope(int index) : index_(index) {
    MINIGRAD_CHECK(cudaGetDevice(&previous_));
    // A new thread has a device but no context, and cuBLAS may not give it one.
    static constinit thread_local bool has_context = false;
    if (previous_ != index || !has_context) MINIGRAD_CHECK(cudaSetDevice(index));
    has_context = true;
  }
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_ != index_) warn(cudaSetDevice(previous_), "cudaSetDevice");
  }

 private:
  int index_, previous_ = 0;
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, void (*)(Handle)>;

// The messages of faults, by their number less one.
class Messages {
 public:
  int number(ErrorKind kind, std::string_view text) {
    const std::lock_guard lock(mutex_);
    const auto [found, is_new] = numbers_.try_emplace({kind, std::string(text)}, all_.size() + 1);
    if (is_new) all_.push_back(&found->first);
    return found->second;
  }

  Error error(const FaultRecord& record) {
    const std::lock_guard lock(mutex_);
    auto [kind, text] = *all_[record.message - 1];
    for (int64_t number : record.numbers) {
      if (const size_t at = text.find("{}"); at != text.npos) text.replace(at, 2, to_text(number));
    }
    return {kind, text +
                      " (found by an earlier kernel on the GPU; no optimizer has changed a "
                      "parameter there since)"};
  }

 private:
  using Message = std::pair<ErrorKind, std::string>;
  std::mutex mutex_;
  std::map<Message, int> numbers_;
  std::vector<const Message*> all_;
};

Messages& messages() {
  static Messages& all = *new Messages;
  return all;
}

struct Copies {
  static constexpr int kMost = 128;
  int count;
  Copy items[kMost];
};

template <class Word>
__device__ void copy_words(const Copy& copy, int64_t first, int64_t step) {
  for (int64_t i = first; i < copy.bytes / sizeof(Word); i += step) {
    static_cast<Word*>(copy.to)[i] = static_cast<const Word*>(copy.from)[i];
  }
}

// Each copy is shared by `parts` blocks.
__global__ void copy_all(Copies copies, int parts) {
  for (int block = blockIdx.x; block < copies.count * parts; block += gridDim.x) {
    const Copy copy = copies.items[block / parts];
    const int64_t first = block % parts * kBlock + threadIdx.x, step = parts * kBlock;
    const auto bits =
        reinterpret_cast<uintptr_t>(copy.to) | reinterpret_cast<uintptr_t>(copy.from) | copy.bytes;
    bits % 16 == 0  ? copy_words<uint4>(copy, first, step)
    : bits % 4 == 0 ? copy_words<uint32_t>(copy, first, step)
                    : copy_words<uint8_t>(copy, first, step);
  }
}

// Rates, settings and keys travel as arguments, since a copy has to wait for the stream.
struct Parcel {
  unsigned char bytes[kBlock];
};

__global__ void unpack(unsigned char* to, Parcel parcel) {
  to[threadIdx.x] = parcel.bytes[threadIdx.x];
}

class CudaGpu;
constinit thread_local CudaGpu* running = nullptr;
constinit thread_local cudaStream_t capturing = nullptr;

// Never destroyed: tensors may outlive the static objects, and CUDA itself.
class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int index) : index_(index) {
    const DeviceScope scope(index);
    MINIGRAD_CHECK(cudaGetDeviceProperties(&properties_, index));
    // A blocking stream is ordered with the legacy default one, which CuPy uses.
    MINIGRAD_CHECK(cudaStreamCreateWithFlags(&stream_, cudaStreamDefault));
    MINIGRAD_CHECK(cudaMalloc(reinterpret_cast<void**>(&raised_), sizeof(int)));
    MINIGRAD_CHECK(cudaMemsetAsync(raised_, 0, sizeof(int), stream_));
    MINIGRAD_CHECK(cudaHostAlloc(reinterpret_cast<void**>(&record_), sizeof(FaultRecord),
                                 cudaHostAllocMapped));
    *record_ = {};
  }

  void* allocate(size_t bytes) override {
    const DeviceScope scope(index_);
    void* block = nullptr;
    const cudaError_t status = cudaMalloc(&block, bytes);
    if (status == cudaErrorMemoryAllocation) return cudaGetLastError(), nullptr;
    check(status, "cudaMalloc");
    return block;
  }
  void release(void* block) override { warn(cudaFree(block), "cudaFree"); }
  bool caches() const override { return caches_; }
  int64_t configuration() const override { return allow_tf32; }

  Properties properties() const override {
    const cudaDeviceProp& p = properties_;
    return {p.name, p.major, p.minor, p.multiProcessorCount, p.totalGlobalMem};
  }

  void run(void (*kernel)(const Call&), const Call& call) override {
    const Active active(this);
    kernel(call);
  }

  void synchronize() override {
    const DeviceScope scope(index_);
    MINIGRAD_CHECK(cudaStreamSynchronize(stream_));
    std::unique_lock lock(fault_mutex_);
    if (record_->message == 0) return;
    // Another thread's kernel may be writing the record just now.
    MINIGRAD_CHECK(cudaStreamSynchronize(stream_));
    const FaultRecord record = std::exchange(*record_, {});
    MINIGRAD_CHECK(cudaMemsetAsync(raised_, 0, sizeof(int), stream_));
    lock.unlock();  // the hook takes the GIL
    if (record.first_stopped && on_stopped_updates)
      on_stopped_updates({DeviceType::CUDA, static_cast<int8_t>(index_)}, record.first_stopped);
    throw messages().error(record);
  }

  void copy(std::span<const Copy> copies) override {
    for (size_t first = 0; first < copies.size(); first += Copies::kMost) {
      Copies some = {static_cast<int>(std::min<size_t>(Copies::kMost, copies.size() - first)), {}};
      size_t largest = 1;
      for (int i = 0; i < some.count; ++i)
        largest = std::max(largest, (some.items[i] = copies[first + i]).bytes);
      const Active active(this);
      const int parts = std::min<int64_t>(ceil_div(largest, 64 * kBlock), 2 * multiprocessors());
      launch(copy_all, {some.count * parts}, some, parts);
    }
  }

  // On a stream of its own, so that other threads can go on using the device.
  std::function<void()> capture(const std::function<void()>& work) override {
    const std::lock_guard lock(capture_mutex_);
    const DeviceScope scope(index_);
    cudaStream_t side = nullptr;
    MINIGRAD_CHECK(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
    const Owned<cudaStream_t> owned_side(
        side, [](cudaStream_t s) { warn(cudaStreamDestroy(s), "cudaStreamDestroy"); });
    MINIGRAD_CHECK(cudaStreamBeginCapture(side, cudaStreamCaptureModeThreadLocal));
    std::exception_ptr failure;
    try {
      const Scoped redirected(capturing, side);
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(side, &graph);
    const Owned<cudaGraph_t> owned_graph(
        graph, [](cudaGraph_t g) { warn(cudaGraphDestroy(g), "cudaGraphDestroy"); });
    if (failure) {
      cudaGetLastError();
      try {
        std::rethrow_exception(failure);
      } catch (const Error& error) {  // a library does not say why its launch has failed
        if (ended == cudaSuccess) throw;
        throw Error(error.kind,
                    concat(error.what(), "; the capture ended in ", cudaGetErrorName(ended)));
      }
    }
    check(ended, "cudaStreamEndCapture");

    cudaGraphExec_t ready = nullptr;
    MINIGRAD_CHECK(cudaGraphInstantiate(&ready, graph, 0));
    const std::shared_ptr<CUgraphExec_st> shared(
        ready, [](cudaGraphExec_t g) { warn(cudaGraphExecDestroy(g), "cudaGraphExecDestroy"); });
    return [this, shared] {
      const DeviceScope scope(index_);
      MINIGRAD_CHECK(cudaGraphLaunch(shared.get(), stream_));
    };
  }

  uintptr_t stream() const override { return reinterpret_cast<uintptr_t>(stream_); }

  // `first` belongs to this device.
  void order(uintptr_t first, uintptr_t then) override {
    if (first == then) return;
    const DeviceScope scope(index_);
    cudaEvent_t event = nullptr;
    MINIGRAD_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    const Owned<cudaEvent_t> owned(
        event, [](cudaEvent_t e) { warn(cudaEventDestroy(e), "cudaEventDestroy"); });
    MINIGRAD_CHECK(cudaEventRecord(event, reinterpret_cast<cudaStream_t>(first)));
    MINIGRAD_CHECK(cudaStreamWaitEvent(reinterpret_cast<cudaStream_t>(then), event, 0));
  }

  void wait_for_all() noexcept override {
    if (cuda_driver->count() == 0) return;  // a forked child, whose lock may be held for ever
    const std::lock_guard lock(capture_mutex_);
    int previous = index_;
    warn(cudaGetDevice(&previous), "cudaGetDevice");
    warn(cudaSetDevice(index_), "cudaSetDevice");
    warn(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
    warn(cudaSetDevice(previous), "cudaSetDevice");
  }

  const cudaDeviceProp& raw_properties() const { return properties_; }
  Fault fault(int message) const { return {raised_, record_, message}; }

 private:
  struct Active {
    explicit Active(CudaGpu* gpu) : device(gpu->index_), self(running, gpu) {}
    DeviceScope device;
    Scoped<CudaGpu*> self;
  };

  const int index_;
  const bool caches_ = [] {
    const char* text = std::getenv("MINIGRAD_CUDA_CACHE");
    return !text || std::strcmp(text, "0") != 0;
  }();
  cudaDeviceProp properties_ = {};
  cudaStream_t stream_ = nullptr;
  int* raised_ = nullptr;
  FaultRecord* record_ = nullptr;
  std::mutex fault_mutex_;
  // Waiting for the whole device fails while any thread captures, and spoils that capture.
  std::mutex capture_mutex_;
};

void transfer(const Call& call) {
  const Array &from = call.in[0], &to = call.out[0];
  const size_t bytes = to.numel() * item_size(to.dtype);
  if (to.device.is_host()) {
    MINIGRAD_CHECK(cudaMemcpyAsync(to.data, from.data, bytes, cudaMemcpyDeviceToHost, stream()));
    return running->synchronize();
  }
  if (!from.device.is_host()) {
    Gpu& source = gpu_of(from.device);
    source.order(source.stream(), running->stream());
    MINIGRAD_CHECK(cudaMemcpyPeerAsync(to.data, to.device.index, from.data, from.device.index,
                                       bytes, stream()));
    return running->order(running->stream(), source.stream());
  }
  if (bytes <= sizeof(Parcel)) {
    Parcel parcel = {};
    std::memcpy(parcel.bytes, from.data, bytes);
    return launch(unpack, {1, static_cast<int>(bytes)}, to.as<unsigned char>(), parcel);
  }
  // The source may change once this returns, and CUDA does not promise to have read it by then.
  MINIGRAD_CHECK(cudaMemcpyAsync(to.data, from.data, bytes, cudaMemcpyHostToDevice, stream()));
  MINIGRAD_CHECK(cudaStreamSynchronize(stream()));
}

// Pinning is slow, so one block of each power of two is kept for good.
void host_call(const Call& call) {
  static std::mutex mutex;
  static void* blocks[64];
  const std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) fail(call.attrs.payload->describe(), ": another collective is running");

  Array source = call.in[0], target = call.out[0];
  const size_t source_bytes = source.numel() * item_size(source.dtype),
               target_bytes = target.numel() * item_size(target.dtype);
  const int power = std::bit_width(source_bytes + target_bytes);
  if (!blocks[power]) {
    MINIGRAD_CHECK(cudaHostAlloc(&blocks[power], size_t{1} << power, cudaHostAllocPortable));
  }
  source.data = blocks[power];
  target.data = source.as<std::byte>() + source_bytes;
  source.device = target.device = {};

  const auto copy = [](void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    if (bytes) MINIGRAD_CHECK(cudaMemcpyAsync(to, from, bytes, kind, stream()));
    running->synchronize();
  };
  copy(source.data, call.in[0].data, source_bytes, cudaMemcpyDeviceToHost);
  call.attrs.payload_as<HostCall>().run(source, target);
  copy(call.out[0].data, target.data, target_bytes, cudaMemcpyHostToDevice);
}

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail("CUDA: ", cudaGetErrorString(status), " (", cudaGetErrorName(status), "), in ", call);
}

// CUDA has gone when the process is ending, and in a forked child.
void warn(cudaError_t status, const char* call) {
  if (status == cudaSuccess || status == cudaErrorCudartUnloading ||
      status == cudaErrorInitializationError)
    return;
  cudaGetLastError();
  std::fprintf(stderr, "minigrad: CUDA: %s, in %s\n", cudaGetErrorString(status), call);
}

cudaStream_t stream() {
  return capturing ? capturing : reinterpret_cast<cudaStream_t>(running->stream());
}

int multiprocessors() { return running->raw_properties().multiProcessorCount; }

Fault fault(ErrorKind kind, std::string_view message) {
  return running->fault(message.empty() ? 0 : messages().number(kind, message));
}

Gpu* make_gpu(int index) { return new CudaGpu(index); }

static const Registration kernels([] {
  register_kernel("transfer", DeviceType::CUDA, {transfer, nullptr, kAllDTypes});
  register_kernel("host_call", DeviceType::CUDA, {host_call, nullptr, kAllDTypes});
});

}  // namespace mg::cuda
