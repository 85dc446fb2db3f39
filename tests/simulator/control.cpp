// Branches, calls, and what the lanes of a warp exchange.
#include <cstring>

#include "machine.h"

namespace simulator {
namespace {

void copy_variable(Thread& t, u64 to, u64 from, u64 bytes) {
  std::memcpy(generic_data(t, to, bytes, 1, Access::Write), generic_data(t, from, bytes, 1, Access::Read), bytes);
}

Action decode_call(const Statement& s) {
  const bool has_result = s.operands.at(0).function.empty();
  const std::size_t named = has_result ? 1 : 0;
  const std::string name = s.operands.at(named).function;
  const std::vector<int> arguments =
      named + 1 < s.operands.size() ? s.operands[named + 1].registers : std::vector<int>{};
  if (name == "__assertfail") {
    return [message = arguments.at(0)](Thread& t) {
      const char* text = nullptr;
      std::memcpy(static_cast<void*>(&text), generic_data(t, t[message], 8, 8, Access::Read), 8);
      throw Fault(std::string("an assertion failed: ") + text);
    };
  }
  if (name.empty()) throw Unsupported{};
  return [=, result = has_result ? s.reg(0) : kTrue](Thread& t) {
    const Function& callee = t.block->cluster->program.functions.at(name);
    if (callee.start < 0) throw Fault("the simulator does not have " + name);
    for (std::size_t k = 0; k < arguments.size(); ++k) {
      copy_variable(t, callee.parameters.at(k).address, t[arguments[k]], callee.parameters[k].bytes);
    }
    t.calls.push_back({t.pc, &callee, t[result]});
    t.pc = callee.start;
  };
}

void return_or_exit(Thread& t) {
  if (t.calls.empty()) {
    t.state = Thread::State::Exited;
    return;
  }
  const Thread::Call call = t.calls.back();
  t.calls.pop_back();
  for (const Variable& result : call.callee->results)
    copy_variable(t, call.result_address, result.address, result.bytes);
  t.pc = call.return_to;
}

Action decode_shuffle(Statement& s) {
  enum Mode : u8 { Up, Down, Butterfly, Index };
  const int mode = s.take_one_of({"up", "down", "bfly", "idx"});
  s.ignore({"sync", "b32"});
  const auto shuffle = [mode, to = s.operands.at(0).registers, a = s.reg(1), b = s.reg(2), c = s.reg(3)](Warp& warp,
                                                                                                         u32 lanes) {
    std::array<u64, kLanes> offered{};
    for (int lane = 0; lane < kLanes; ++lane) offered[lane] = (lanes >> lane & 1) != 0 ? warp.lanes[lane][a] : kGarbage;
    for (int lane = 0; lane < kLanes; ++lane) {
      if ((lanes >> lane & 1) == 0) continue;
      const Thread& t = warp.lanes[lane];
      const int given = t.word(b) & 31;
      const int segment = t.word(c) >> 8 & 31;
      const int limit = (lane & segment) | (t.word(c) & 31 & ~segment);
      const int source =
          std::array{lane - given, lane + given, lane ^ given, (lane & segment) | (given & ~segment)}[mode];
      const bool is_inside = mode == Up ? source >= limit : source <= limit;
      t[to[0]] = offered[is_inside ? source : lane];
      if (to.size() > 1) t[to[1]] = is_inside ? 1 : 0;
    }
  };
  return with_warp(shuffle, s.reg(4));
}

Action decode_vote(Statement& s) {
  const int mode = s.take_one_of({"all", "any", "ballot"});
  if (mode < 0) throw Unsupported{};
  s.ignore({"sync", "pred", "b32"});
  const auto vote = [mode, d = s.reg(0), a = s.reg(1), is_negated = s.operands[1].is_negated](Warp& warp, u32 lanes) {
    u32 ayes = 0;
    for (const Thread& t : warp.lanes) ayes |= u32{t.holds(a) != is_negated} << t.index % kLanes & lanes;
    for (const Thread& t : warp.lanes) {
      if ((lanes >> t.index % kLanes & 1) != 0) t[d] = std::array<u32, 3>{ayes == lanes, ayes != 0, ayes}[mode];
    }
  };
  return with_warp(vote, s.reg(2));
}

}  // namespace

Action with_warp(WarpAction action, int mask) {
  return [action = std::move(action), mask](Thread& t) {
    t.partners = mask == kWholeWarp ? ~0U : t.word(mask);
    if ((t.partners >> t.index % kLanes & 1) == 0) throw Fault("the thread is not in its own mask");
    t.gathered_action = action ? &action : nullptr;
    t.state = Thread::State::Gathering;
  };
}

Action decode_control(Statement& s) {
  if (s.name == "bra" || s.name == "call" || s.name == "ret") s.take("uni");
  if (s.name == "bra") return [target = s.reg(0)](Thread& t) { t.pc = static_cast<int>(t[target]); };
  if (s.name == "call") return decode_call(s);
  if (s.name == "ret") return return_or_exit;
  if (s.name == "exit") return [](Thread& t) { t.state = Thread::State::Exited; };
  if (s.name == "trap") return [](Thread&) { throw Fault("the kernel trapped"); };
  if (s.name == "shfl") return decode_shuffle(s);
  if (s.name == "vote") return decode_vote(s);
  if (s.name == "setmaxnreg") {
    s.ignore({"inc", "dec", "sync", "aligned", "u32"});
    return with_warp([](Warp&, u32) {});
  }
  if (s.name == "griddepcontrol") {
    return [waits = s.take_one_of({"wait", "launch_dependents"}) == 0](Thread& t) { t.may_touch_global |= waits; };
  }
  return {};
}

}  // namespace simulator
