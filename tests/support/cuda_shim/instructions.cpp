// The inline PTX of generated code, decoded from its own text: asynchronous copies, matrix loads and products.
// A copy lands only at the wait that covers it. Until then, whoever touches its destination faults.
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "shim.h"

namespace shim {
struct Element {
  int outer, inner;
};

// Where a lane's value belongs, by the formulas of the PTX manual: A as (row, depth), B as (column, depth), and
// C as (row, column). The 32 bits of a register hold `packed` values of A or B.
static Element element_of(char matrix, int packed, int lane, int value) {
  const int group = lane >> 2, in_group = lane & 3, word = value / packed, within = value % packed;
  if (matrix == 'A') return {group + word % 2 * 8, (in_group + word / 2 * 4) * packed + within};
  if (matrix == 'B') return {group, (in_group + word * 4) * packed + within};
  return {group + value / 2 * 8, in_group * 2 + value % 2};
}

// For ldmatrix: the lane that names the row of a register, and the word within that row.
static Element source_of(int lane, int word) { return {word * 8 + lane / 4, lane % 4}; }

struct Decoded {
  std::string name;
  std::vector<int> operands;  // a register's number, or minus an immediate
};

static const Decoded &decoded(const char *text) {
  static std::map<std::string, Decoded, std::less<>> known;
  if (auto found = known.find(std::string_view(text)); found != known.end()) return found->second;
  Decoded &made = known[text] = {{text, strcspn(text, " ;")}, {}};
  for (const char *at = text + made.name.size(); *(at += strcspn(at, "0123456789"));) {
    const int sign = at[-1] == '%' ? 1 : -1;
    made.operands.push_back(sign * (int)strtol(at, (char **)&at, 10));
  }
  return made;
}

struct Operands {
  const Decoded &instruction;
  const Operand *given;
  uint64_t operator[](int place) const {
    const int number = instruction.operands.at(place);
    uint64_t bits = 0;
    return number < 0 ? -number : (memcpy(&bits, given[number].address, given[number].size), bits);
  }
  void set(int place, uint32_t bits) const { memcpy(given[instruction.operands.at(place)].address, &bits, 4); }
};

struct Copy {
  char *to, bytes[16];
  size_t size;
};
static std::deque<std::vector<Copy>> groups[1024];  // for each thread; the last is still open

void forget_copies() {
  for (auto &own : groups) own.clear();
}

static void start_copy(const Operands &operands, bool bypasses_l1) {
  const char *from = (const char *)operands[1];
  Copy copy = {launch_memory + operands[0], {}, operands[2]};
  const size_t size = copy.size, read = operands[3];
  if ((size != 16 && (bypasses_l1 || (size != 4 && size != 8))) || read > size) fault("a copy of %zu bytes", size);
  if (operands[0] % size || (uintptr_t)from % size) fault("a misaligned asynchronous copy");
  if (read) access(from, read, false), memcpy(copy.bytes, from, read);
  set_in_flight(copy.to, size, true);
  auto &own = groups[thread_index().x];
  (own.empty() ? own.emplace_back() : own.back()).push_back(copy);
}

static void commit_copies() {
  auto &own = groups[thread_index().x];
  own.resize(own.size() + 1 + own.empty());
}

static void await_copies(size_t pending) {
  for (auto &own = groups[thread_index().x]; own.size() > pending + 1; own.pop_front())
    for (const Copy &copy : own.front())
      set_in_flight(copy.to, copy.size, false), memcpy(copy.to, copy.bytes, copy.size);
}

static void load_matrices(const Operands &operands, const char *site) {
  const Offer *rows = exchange((uintptr_t)site, {(uint32_t)operands[4]});
  if (operands[4] % 16) fault("a misaligned row of a matrix");
  count_banks(site, launch_memory + operands[4], 16);
  for (int word = 0; word < 4; ++word) {
    const Element source = source_of(thread_index().x % 32, word);
    const char *from = launch_memory + rows[source.outer].words[0] + 4 * source.inner;
    access(from, 4, false);
    operands.set(word, *(const uint32_t *)from);
  }
}

static float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
static uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
static uint32_t to_f16(uint32_t bits) { return __builtin_bit_cast(uint16_t, (_Float16)as_float(bits)); }
static uint32_t to_bf16(uint32_t bits) {
  return isnan(as_float(bits)) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
static uint32_t to_tf32(uint32_t bits) { return isnan(as_float(bits)) ? 0x7FFFE000 : (bits + 0x1000) & ~0x1FFFu; }

struct Form {
  int packed;
  double (*value)(uint32_t bits);
};
static const std::map<std::string, Form> FORMS = {
    {"mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32", {4, [](uint32_t bits) -> double { return (int8_t)bits; }}},
    {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
     {2, [](uint32_t bits) -> double { return __builtin_bit_cast(_Float16, (uint16_t)bits); }}},
    {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32",
     {2, [](uint32_t bits) -> double { return as_float(bits << 16); }}},
    {"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32",
     {1, [](uint32_t bits) -> double { return as_float(bits & ~0x1FFFu); }}},
};

// The operands are D, A, B and C, in 4, 4, 2 and 4 registers. The lanes of a warp run in turn, and the first unpacks.
static void multiply(const Operands &operands, const Form &form, const char *site) {
  static double a[16][32], b[8][32];
  Offer own;
  for (int word = 0; word < 6; ++word) own.words[word] = operands[4 + word];
  const Offer *offers = exchange((uintptr_t)site, own);
  const int lane = thread_index().x % 32, packed = form.packed;
  for (int other = 0; other < 32 && lane == 0; ++other)
    for (int value = 0; value < 6 * packed; ++value) {
      const bool in_a = value < 4 * packed;
      const Element at = element_of(in_a ? 'A' : 'B', packed, other, value % (4 * packed));
      const uint32_t bits = offers[other].words[value / packed] >> value % packed * 32 / packed;
      (in_a ? a : b)[at.outer][at.inner] = form.value(bits);
    }
  for (int value = 0; value < 4; ++value) {
    const Element at = element_of('C', 1, lane, value);
    double sum = 0;
    for (int k = 0; k < 8 * packed; ++k) sum += a[at.outer][k] * b[at.inner][k];
    const uint32_t before = operands[10 + value];
    operands.set(value, packed == 4 ? before + (int32_t)sum : as_bits(as_float(before) + sum));
  }
}

void execute(const char *text, const Operand *given) {
  const Operands operands = {decoded(text), given};
  const std::string &name = operands.instruction.name;
  if (name == "cp.async.cg.shared.global") return start_copy(operands, true);
  if (name == "cp.async.ca.shared.global") return start_copy(operands, false);
  if (name == "cp.async.commit_group") return commit_copies();
  if (name == "cp.async.wait_group") return await_copies(operands[0]);
  if (name == "ldmatrix.sync.aligned.m8n8.x4.shared.b16") return load_matrices(operands, text);
  if (name == "cvt.rna.tf32.f32") return operands.set(0, to_tf32(operands[1]));
  if (name == "cvt.rn.f16x2.f32") return operands.set(0, to_f16(operands[1]) << 16 | to_f16(operands[2]));
  if (name == "cvt.rn.bf16x2.f32") return operands.set(0, to_bf16(operands[1]) << 16 | to_bf16(operands[2]));
  if (auto form = FORMS.find(name); form != FORMS.end()) return multiply(operands, form->second, text);
  fault("the instruction %s is unknown", name.c_str());
}
}  // namespace shim

// For tests.
extern "C" {
shim::Element shim_element_of(char matrix, int packed, int lane, int value) {
  return shim::element_of(matrix, packed, lane, value);
}
shim::Element shim_source_of(int lane, int word) { return shim::source_of(lane, word); }
}
