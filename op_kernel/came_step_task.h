// A job together with what this step brings for it, and how a core reads that from the table.
#ifndef CAME_STEP_TASK_H
#define CAME_STEP_TASK_H

#include "came_step_memory.h"

namespace came {

struct Task {
  uint64_t table;
  Header header;
  int32_t index;  // of the job
  Job job;        // Its `grad` has an address.
  Numbers numbers;
  uint64_t gradient;  // The address that the step has brought, or 0.
  int64_t steps;
  int64_t skips;
  Decision decision;

  __aicore__ inline bool Steps() const { return gradient != 0 && decision.skips == 0; }
};

// Records pass between the scalar unit and a buffer as such words.
typedef int64_t __attribute__((may_alias, aligned(4))) RecordWord;

template <typename Record>
constexpr int32_t RECORD_WORDS = sizeof(Record) / sizeof(int64_t);

// Reads records through the buffer. The scalar unit's own cache may still hold what an earlier step
// had at the same address.
class TableReader {
 public:
  __aicore__ inline explicit TableReader(uint64_t table) : table_(table) {
    InitQueue(queue_, 1, (JOB + RECORD_WORDS<Job>)*sizeof(int64_t) / sizeof(float));
  }

  // Gives the first item of a list, and fills in all of its task.
  __aicore__ inline WorkItem ReadFirst(Task& task, int64_t place) {
    words_ = queue_.AllocTensor<int64_t>();
    Load<Header>(JOB, table_, 0);
    Load<WorkItem>(ITEM, table_ + place, 0);
    queue_.EnQue(words_);
    Arrive();
    task.table = table_;
    Read(task.header, JOB);
    task.index = -1;
    return ReadItem(task);
  }

  // Starts to load the item that ReadNext will give.
  __aicore__ inline void FetchItem(int64_t place) {
    Fetch(queue_, GlobalAt<int64_t>(table_ + place, 0), Contiguous<WorkItem>(1));
  }

  __aicore__ inline WorkItem ReadNext(Task& task) {
    Arrive();
    return ReadItem(task);
  }

 private:
  // Where each record starts in the buffer. It must be on a block, which is 4 words.
  enum Word : int32_t {
    ITEM = 0,
    NUMBERS = 8,
    GRADIENT = 16,
    STEPS = 20,
    SKIPS = 24,
    DECISION = 28,
    JOB = 32
  };

  // The stages of one job that follow each other on a core share their task, and so its decision.
  __aicore__ inline WorkItem ReadItem(Task& task) {
    WorkItem item;
    Read(item, ITEM);
    Release();
    if (item.job != task.index) {
      ReadTask(task, item);
    }
    return item;
  }

  __aicore__ inline void ReadTask(Task& task, const WorkItem& item) {
    const StepArrays& arrays = task.header.arrays;
    const bool isDecided = item.stage > Stage::CLIP && item.stage != Stage::WHOLE_VECTOR &&
                           item.stage != Stage::WHOLE_STACK;
    words_ = queue_.AllocTensor<int64_t>();
    Load<uint64_t>(GRADIENT, arrays.gradients, item.job);
    Load<Job>(JOB, table_ + sizeof(Header), item.job);
    Load<Numbers>(NUMBERS, arrays.numbers, item.group);
    if (isDecided) {
      Load<Decision>(DECISION, task.header.decisions, item.job);
    } else {
      Load<int64_t>(STEPS, arrays.steps, item.job);
      Load<int64_t>(SKIPS, arrays.skips, item.job);
    }
    queue_.EnQue(words_);
    Arrive();
    task.index = item.job;
    task.decision = Decision{};
    Read(task.gradient, GRADIENT);
    if (task.gradient != 0) {
      Read(task.job, JOB);
      Read(task.numbers, NUMBERS);
      if (task.job.grad.address == 0) {
        task.job.grad.address = task.gradient;
      }
      if (isDecided) {
        Read(task.decision, DECISION);
      } else {
        Read(task.steps, STEPS);
        Read(task.skips, SKIPS);
      }
    }
    Release();
  }

  template <typename Record>
  __aicore__ inline void Load(Word word, uint64_t array, int64_t index) {
    CopyToLocal(words_[word], GlobalAt<int64_t>(array, index * RECORD_WORDS<Record>),
                Contiguous<Record>(1));
  }

  __aicore__ inline void Arrive() {
    words_ = queue_.DeQue<int64_t>();
    Sync<HardEvent::MTE2_S>();
  }

  template <typename Record>
  __aicore__ inline void Read(Record& record, Word word) {
    static_assert(sizeof(Record) % sizeof(int64_t) == 0);
    for (int32_t i = 0; i < RECORD_WORDS<Record>; ++i) {
      reinterpret_cast<RecordWord*>(&record)[i] = words_.GetValue(word + i);
    }
  }

  __aicore__ inline void Release() {
    Sync<HardEvent::S_MTE2>();
    queue_.FreeTensor(words_);
  }

  const uint64_t table_;
  InQueue queue_;
  LocalTensor<int64_t> words_;
};

}  // namespace came

#endif  // CAME_STEP_TASK_H
