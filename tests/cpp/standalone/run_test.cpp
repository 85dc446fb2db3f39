// What holds on both devices.
#include <map>
#include <thread>

#include "bundle_fixture.h"

namespace flyback {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class RunTest : public BundleFixture, public testing::WithParamInterface<Device> {
 protected:
  RunTest() : BundleFixture(GetParam()) {}
};

INSTANTIATE_TEST_SUITE_P(Devices, RunTest, testing::Values(Device::Cpu, Device::Cuda),
                         [](const auto& test) { return to_string(test.param); });

TEST_P(RunTest, OutputsOutliveTheModelAndAreFreedOnAnyThread) {
  PlanBuilder b = builder();
  const TensorRef x = b.input({2});
  const Expr scale = b.integer_input();
  const TensorRef weight = b.input({2});
  const TensorRef out = b.allocate({2});
  add(b, out, x, weight, 2, scale);
  add_entry(b, {"x", "scale"}, {out, scale + 1}, {add_weight({10, 20})});
  std::optional<Instance> instance(load());
  std::int64_t three = 3;
  std::vector<Tensor> outputs = instance->run({tensor({2}, {1, 2}).view(), integer_at(three)});
  instance.reset();
  EXPECT_THAT(floats_of(outputs[0]), ElementsAre(31, 62));
  EXPECT_EQ(outputs[0].view().device.device_type, dl_device().device_type);
  EXPECT_EQ(outputs[1].view().device.device_type, kDLCPU);
  EXPECT_EQ(*outputs[1].data<std::int64_t>(), 4);
  std::thread([&] { outputs.clear(); }).join();
}

TEST_P(RunTest, TakesAnyStridesAndAlignment) {
  add_tripling_entry();
  Instance instance(load());
  const Tensor memory = tensor({8}, {0, 1, 2, 3, 4, 5, 6, 7});
  const auto run = [&](const Tensor& base, Sizes sizes, Sizes strides, std::uint64_t byte_offset) {
    DLTensor x = tensor_at(base.data(), sizes, kFloat32, dl_device());
    x.strides = strides.empty() ? nullptr : strides.data();
    x.byte_offset = byte_offset;
    return floats_of(instance.run({x})[0]);
  };
  EXPECT_THAT(run(memory, {2, 2}, {}, 16), ElementsAre(12, 15, 18, 21));
  EXPECT_THAT(run(memory, {2, 2}, {}, 4), ElementsAre(3, 6, 9, 12));
  EXPECT_THAT(run(memory, {3, 2}, {1, 4}, 0), ElementsAre(0, 12, 3, 15, 6, 18));
  EXPECT_THAT(run(memory, {2, 2}, {-4, -1}, 28), ElementsAre(21, 18, 9, 6));
  EXPECT_THAT(run(memory, {2, 2}, {0, 3}, 0), ElementsAre(0, 9, 0, 9));
  EXPECT_THAT(run(memory, {0, 2}, {5, 7}, 1), IsEmpty());

  Floats shifted(5);
  std::memcpy(reinterpret_cast<char*>(shifted.data()) + 1, Floats{1, 2, 3, 4}.data(), 16);
  EXPECT_THAT(run(tensor({5}, shifted), {2, 2}, {1, 2}, 1), ElementsAre(3, 9, 6, 12));
}

TEST_P(RunTest, SaysWhatWasExpectedOfAnInput) {
  add_tripling_entry();
  Instance instance(load());
  const Tensor good = tensor({1, 2}, {1, 2});
  const std::string device = GetParam() == Device::Cuda ? "cuda:0" : "cpu";
  const auto expect_refusal = [&](const std::string& text, Sizes sizes, auto spoil) {
    DLTensor x = tensor_at(good.data(), sizes, kFloat32, dl_device());
    spoil(x);
    EXPECT_THAT([&] { instance.run({x}); }, fails(FLYBACK_BAD_INPUT, text));
  };
  const auto keep = [](DLTensor&) {};
  expect_refusal("input 'x': expected f32[s0, 2] on " + device + ", but got f32[2] on " + device, {2}, keep);
  expect_refusal("input 'x': expected f32[1, 2]", {1, 1}, keep);
  expect_refusal("size 0 to be between 0 and 1048576, but got 2000000", {2000000, 2}, keep);
  expect_refusal("negative size", {-1, 2}, keep);
  expect_refusal("more than 2^56 elements", {1LL << 40, 1LL << 40}, keep);
  expect_refusal("but got i32[1, 2]", {1, 2}, [](DLTensor& x) { x.dtype.code = kDLInt; });
  expect_refusal("but got f32x4[1, 2]", {1, 2}, [](DLTensor& x) { x.dtype.lanes = 4; });
  expect_refusal("but got complex64[1, 2]", {1, 2}, [](DLTensor& x) { x.dtype = {kDLComplex, 64, 1}; });
  expect_refusal("but got f32[1, 2] on cuda:1", {1, 2}, [](DLTensor& x) { x.device = {kDLCUDA, 1}; });
  expect_refusal("data is null", {1, 2}, [](DLTensor& x) { x.data = nullptr; });
  expect_refusal("shape is null", {1, 2}, [](DLTensor& x) { x.shape = nullptr; });
  EXPECT_THAT([&] { instance.run({}); }, fails(FLYBACK_BAD_INPUT, "expected 1 input (x), but got 0"));
  EXPECT_THAT(floats_of(instance.run({good.view()})[0]), ElementsAre(3, 6));
}

TEST_P(RunTest, WritesBackToAnInputThatItHadToCopy) {
  PlanBuilder b = builder();
  const TensorRef x = b.input({2});
  add(b, x, x, b.input({2}), 2);
  add_entry(b, {"x"}, {}, {add_weight({10, 20})});
  const Model model = load();
  EXPECT_TRUE(model.input(0).is_written);
  Instance instance(model);
  const Tensor memory = tensor({3}, {1, 2, 3});
  Sizes sizes{2};
  DLTensor x_view = tensor_at(memory.data(), sizes, kFloat32, dl_device());
  instance.run({x_view});
  std::int64_t stride = 2;
  x_view.strides = &stride;
  instance.run({x_view});
  EXPECT_THAT(floats_of(memory), ElementsAre(21, 22, 23));
  stride = 0;
  EXPECT_THAT([&] { instance.run({x_view}); }, fails(FLYBACK_BAD_INPUT, "the model writes to this input"));
}

TEST_P(RunTest, TriesEntriesInOrder) {
  for (const bool is_general : {false, true}) {
    PlanBuilder b = builder();
    const TensorRef x = b.input({1});
    const TensorRef out = b.allocate({1});
    add(b, out, x, x, 1, b.integer_input(), {.multiple_of_16 = !is_general});
    add_entry(b, {"x", "scale"}, {out, Expr(is_general)});
  }
  Instance instance(load());
  for (std::int64_t scale : {16, 17}) {
    const std::vector<Tensor> outputs = instance.run({tensor({1}, {1}).view(), integer_at(scale)});
    EXPECT_THAT(floats_of(outputs[0]), ElementsAre(scale + 1));
    EXPECT_EQ(*outputs[1].data<std::int64_t>(), scale - 16);
  }
}

TEST_P(RunTest, EachInstanceHasItsOwnState) {
  add_totalling_entry();
  const Model model = load();
  Instance first(model);
  Instance second(model);
  const auto add_to = [&](Instance& instance, float value, std::int64_t allowed = 0) {
    const std::vector<Tensor> outputs = instance.run({tensor({2}, {1, value}).view(), integer_at(allowed)});
    instance.wait();
    return floats_of(outputs[0]);
  };
  EXPECT_THAT(add_to(first, 2), ElementsAre(11, 22));
  EXPECT_THAT(add_to(second, 5), ElementsAre(11, 25));
  // A failure before the first write leaves the instance usable, and one after it does not.
  EXPECT_THAT([&] { add_to(first, 2, -3); }, fails(FLYBACK_BAD_INPUT, "expected no debt, but got -3"));
  EXPECT_THAT(add_to(first, 2), ElementsAre(12, 24));
  EXPECT_THAT([&] { add_to(first, -1); }, fails(FLYBACK_BAD_INDEX, "index out of range"));
  EXPECT_THAT([&] { add_to(first, 2); }, testing::ThrowsMessage<RuntimeError>(testing::HasSubstr("eset the instance")));
  EXPECT_THAT(add_to(second, 5), ElementsAre(12, 30));
  first.reset();
  EXPECT_THAT(add_to(first, 2), ElementsAre(11, 22));
}

TEST_P(RunTest, BranchesOnATensor) {
  PlanBuilder adds = builder();
  const TensorRef addend = adds.input({2});
  const TensorRef sum = adds.allocate({2});
  add(adds, sum, addend, adds.input({2}), 2);
  PlanBuilder keeps = builder();
  const Branch branch{add_plan(adds, {sum}, {add_weight({10, 20})}), add_plan(keeps, {keeps.input({2})})};
  PlanBuilder b = builder();
  const TensorRef predicate = b.input({});
  const TensorRef x = b.input({2});
  const TensorRef result = b.buffer({2});
  b.call(0, {predicate, x}, {PlanBuilder::tensor_binding(result)}).routine = branch;
  add_entry(b, {"predicate", "x"}, {result});
  Instance instance(load());
  const Tensor given = tensor({2}, {1, 2});
  EXPECT_THAT(floats_of(instance.run({tensor({}, {0.5}).view(), given.view()})[0]), ElementsAre(11, 22));
  const std::vector<Tensor> kept = instance.run({tensor({}, {-0.0F}).view(), given.view()});
  EXPECT_THAT(floats_of(kept[0]), ElementsAre(1, 2));
  EXPECT_NE(kept[0].data(), given.data());
}

TEST_P(RunTest, LoopsAsOftenAsATensorSays) {
  PlanBuilder condition = builder();
  const Expr remaining = condition.integer_input();
  condition.input({2});
  condition.input({2});
  PlanBuilder body = builder();
  const Expr left = body.integer_input();
  const TensorRef total = body.input({2});
  const TensorRef next = body.allocate({2});
  add(body, next, total, body.input({2}), 2);
  const Loop loop{add_plan(condition, {remaining}), add_plan(body, {left - 1, next})};

  PlanBuilder b = builder();
  const TensorRef x = b.input({2});
  b.dtype = DType::Int8;
  const TensorRef count = b.input({});
  b.dtype = DType::Float32;
  const Expr read = Expr::symbol(b.plan.symbol_count++, {}, 1);
  b.call(0, {count}, {{Binding::Kind::Integer, -1, read}}).routine = ReadInteger{};
  const TensorRef result = b.buffer({2});
  b.call(1, {-read, x, x}, {{}, PlanBuilder::tensor_binding(result)}).routine = loop;
  add(b, x, x, x, 2);  // which must not change the result of a loop that never ran
  add_entry(b, {"x", "count"}, {result});
  Instance instance(load());
  for (std::int8_t negated : {0, -3}) {
    Sizes none;
    const Tensor counted = copy_to(tensor_at(&negated, none, {kDLInt, 8, 1}), dl_device());
    EXPECT_THAT(floats_of(instance.run({tensor({2}, {1, 2}).view(), counted.view()})[0]),
                ElementsAre(1 - negated, 2 - 2 * negated));
  }
}

TEST_P(RunTest, UsesTheCallersAllocator) {
  struct Arena {
    Tensor memory;
    std::size_t next = 0;
    std::size_t end = 512;
    std::map<void*, std::size_t> held = {};
  } arena{tensor({256}, Floats(256))};
  const flyback_allocator allocator{
      &arena,
      [](void* context, std::size_t bytes, void*) -> void* {
        Arena& self = *static_cast<Arena*>(context);
        if (self.next >= self.end) return nullptr;
        return self.held.emplace(self.memory.data<char>() + std::exchange(self.next, self.next + 256), bytes)
            .first->first;
      },
      [](void* context, void* memory, std::size_t bytes, void*) {
        EXPECT_EQ(static_cast<Arena*>(context)->held.extract(memory).mapped(), bytes);
      }};
  add_tripling_entry();
  Instance instance(load());
  const auto run = [&] { return instance.run({tensor({1, 2}, {1, 2}).view()}, {0, nullptr, &allocator, 0}); };
  std::vector<Tensor> outputs = run();
  EXPECT_THAT(floats_of(outputs[0]), ElementsAre(3, 6));
  EXPECT_THAT(arena.held, ElementsAre(testing::Pair(outputs[0].data(), 8)));
  outputs.clear();
  arena.end = 768;
  EXPECT_THAT(run, fails(FLYBACK_OUT_OF_MEMORY, "cannot allocate 8 bytes"));
  arena.next = 8;
  EXPECT_THAT(run, fails(FLYBACK_BAD_INPUT, "the allocator: expected memory aligned"));
  EXPECT_THAT(arena.held, IsEmpty());
}

}  // namespace
}  // namespace flyback
