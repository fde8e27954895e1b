// Checkpoints, signals and MPI, mostly through the binary.
#include <backflow/backflow.h>
#include <fmt/format.h>
#include <spawn.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <random>

#include "tests/cli/command_line.h"
#include "tests/support/nets.h"
#include "train/checkpoint.h"

namespace backflow::test {
namespace {

constexpr const char* kLayers = R"(
  op { type: "FC" input: ["h", "w", "b"] output: "y" }
  op { type: "Sqr" input: "y" output: "squares" }
  op { type: "AveragedLoss" input: "squares" output: "loss" })";
constexpr const char* kPlain = R"(op { type: "Tanh" input: "x" output: "h" })";
constexpr const char* kNoisy = R"(
  op { type: "SpatialBN" input: ["x", "scale", "bias", "mean", "variance"] output: ["n", "mean", "variance", "m", "v"]
       arg { name: "is_test" i: 0 } }
  op { type: "Dropout" input: "n" output: ["h", "mask"] arg { name: "ratio" f: 0.3 } arg { name: "is_test" i: 0 } })";

TensorMap first_weights() {
  TensorMap weights{{"w", random_tensor({2, 3}, 1)}, {"b", random_tensor({2}, 2)}};
  for (const char* name : {"scale", "bias", "mean", "variance"}) weights[name] = floats({3}, {1, 1, 1});
  return weights;
}

bool has(const std::string& text, std::string_view part) { return text.find(part) != std::string::npos; }

class Survival : public CommandLine {
 protected:
  Survival() {
    scratch.write("plain.pbtxt", std::string(kPlain) + kLayers);
    scratch.write("noisy.pbtxt", std::string(kNoisy) + kLayers);
    save_tensors(first_weights(), scratch.path("init.safetensors"));
    save_tensor(random_tensor({11, 3}, 3), scratch.path("x.npy"));
  }

  // By default an epoch has three steps.
  static std::string train(std::string_view flags, std::string_view model = "noisy", int batch = 4) {
    return fmt::format("train {}.pbtxt --init init.safetensors --data x=x.npy --loss loss --lr 0.01 --batch {} {}",
                       model, batch, flags);
  }

  void expect_refusal(const std::string& words, std::string_view part) const {
    const Outcome outcome = backflow(words);
    EXPECT_EQ(outcome.status, 1) << words;
    EXPECT_TRUE(has(outcome.err, part)) << outcome.err;
  }

  pid_t start(const std::string& words) const {
    std::string line = fmt::format("cd '{}' && exec '{}' {} >out 2>err", scratch.path(""), BACKFLOW_BINARY, words);
    std::string shell = "sh", flag = "-c";
    const std::array<char*, 4> arguments{shell.data(), flag.data(), line.data(), nullptr};
    pid_t child = 0;
    if (::posix_spawn(&child, "/bin/sh", nullptr, nullptr, arguments.data(), environ) != 0) throw Error("no shell");
    return child;
  }

  // The checkpoints are in the scratch folder itself.
  int64_t newest_step() const {
    int64_t newest = 0;
    for (const std::string& name : scratch.files()) {
      if (name.starts_with("checkpoint-")) newest = std::stoll(name.substr(name.find('-') + 1));
    }
    return newest;
  }

  // Returns the signal that ended it, or 0.
  int end_when(pid_t child, const std::function<bool()>& is_time, int signal, unsigned microseconds = 0) const {
    int status = 0;
    while (!is_time()) {
      if (::waitpid(child, &status, WNOHANG) != 0) return 0;
      ::usleep(500);
    }
    ::usleep(microseconds);
    ::kill(child, signal);
    ::waitpid(child, &status, 0);
    return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  }

  // Finishes the run that the checkpoints are of, and compares it with one that was never broken.
  void expect_same_as_unbroken(const std::string& flags) const {
    const std::string whole = fmt::format("{} --epochs {} ", flags, newest_step() / 3 + 2);
    const std::string resumed = output_of(train(whole + "--checkpoint . --resume --out resumed.safetensors"));
    const std::string unbroken = output_of(train(whole + "--out unbroken.safetensors"));
    EXPECT_EQ(resumed.substr(resumed.find('\n')), unbroken.substr(unbroken.find('\n')));
    EXPECT_EQ(weights("resumed"), weights("unbroken"));
    EXPECT_NE(weights("resumed"), weights("init"));
  }

  TensorMap weights(const std::string& name) const { return load_tensors(scratch.path(name + ".safetensors")); }
};

TEST_F(Survival, ARunThatIsKilledTwentyTimesReachesTheSameWeights) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the moments should repeat.
  for (int kills = 0; kills < 20; ++kills) {
    const int64_t before = newest_step();
    const pid_t child = start(train("--warmup 50 --epochs 99999999 --checkpoint . --checkpoint-every 2 --resume"));
    ASSERT_EQ(end_when(
                  child, [&] { return newest_step() > before; }, SIGKILL, random() % 5000),
              SIGKILL)
        << read_file(scratch.path("err"));
  }
  expect_same_as_unbroken("--warmup 50");
  const std::vector<std::string> files = scratch.files();
  EXPECT_EQ(std::ranges::count_if(files, [](const std::string& name) { return has(name, "checkpoint-"); }), 2);
  EXPECT_TRUE(std::ranges::none_of(files, [](const std::string& name) { return name.ends_with(".tmp"); }));
}

TEST_F(Survival, ASignalWritesACheckpointFirst) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    const int64_t before = newest_step();
    const std::string messages = scratch.write("err", "");
    const pid_t child = start(train("--epochs 99999999 --checkpoint . --resume --out never.safetensors"));
    ASSERT_EQ(end_when(child, [&] { return has(read_file(messages), "training "); }, signal), signal);
    EXPECT_GT(newest_step(), before);
    EXPECT_TRUE(has(read_file(messages), fmt::format("stopped after step {} ", newest_step())));
  }
  EXPECT_EQ(std::ranges::count(scratch.files(), "never.safetensors"), 0);
  expect_same_as_unbroken("");
}

TEST_F(Survival, TheLibraryResumesWhereItWasCancelled) {
  const Net net =
      parse_net(std::string(R"(op { type: "Dropout" input: "x" output: "h" arg { name: "is_test" i: 0 } })") + kLayers);
  const TensorMap data{{"x", random_tensor({11, 3}, 3)}};
  for (const bool per_example : {false, true}) {
    TrainOptions options{.schedule = Schedule::kCosine, .batch = 4, .epochs = 3, .per_example = per_example};
    Workspace unbroken;
    unbroken.set(first_weights());
    const Progress expected = backflow::train(net, unbroken, data, options);

    options.checkpoints = {.folder = scratch.path(per_example ? "a/b" : "c"), .resume = true};
    std::atomic<bool> stop = false;
    const CancelWhen guard(stop);
    options.on_step = [&](const Progress& progress) { stop = progress.step == 7; };
    Workspace first, second;
    first.set(first_weights());
    second.set(first_weights());
    EXPECT_THROW(backflow::train(net, first, data, options), Cancelled);
    stop = false;
    const Progress resumed = backflow::train(net, second, data, options);
    EXPECT_EQ(second.tensor("w"), unbroken.tensor("w"));
    EXPECT_EQ(resumed.metrics, expected.metrics);
    EXPECT_EQ(resumed.rows, 33);
  }
}

TEST_F(Survival, AFolderServesOneRun) {
  {
    const CheckpointFolder held(scratch.path("run"));
    expect_refusal(train("--checkpoint run --resume"), "another run");
  }
  output_of(train("--checkpoint run --epochs 2"));
  const std::string resume = "--checkpoint run --resume --epochs 3 ";
  expect_refusal(train("--checkpoint run"), "--resume");
  expect_refusal(train(resume + "--wrt w --wrt b"), "trained blobs is not the same");
  expect_refusal(train(resume, "plain"), "model is not the same");
  expect_refusal(train(resume, "noisy", 5), "batch was \"4\", and is now \"5\"");
  expect_refusal(train(resume + "--optimizer sgd"), "optimizer");
  expect_refusal(train("--checkpoint run --resume"), "at step 6, and this run has only 3");
  save_tensor(random_tensor({4, 3}, 1), scratch.path("wide.npy"));
  expect_refusal(train(resume + "--input w=wide.npy"), "\"w\" was float32[2, 3]");
  EXPECT_TRUE(has(backflow(train(resume + "--clip-norm 1")).err, "limit on the norm was \"0\", and is now \"1\""));
  save_tensor(random_tensor({11, 3}, 4), scratch.path("x.npy"));
  expect_refusal(train(resume), "data is not the same");
  expect_refusal(train("--checkpoint x.npy"), "x.npy: cannot");
  EXPECT_EQ(backflow(train("--resume")).status, 2);
}

TEST_F(Survival, TheOrderOfTheWeightsDoesNotMatterAndInitTakesOnlyWeights) {
  output_of(train("--wrt w --wrt b --checkpoint ."));
  TensorMap saved = weights("checkpoint-000000003");
  std::erase_if(saved, [](const auto& named) { return named.first.starts_with("backflow/"); });
  save_tensors(saved, scratch.path("bare.safetensors"));
  for (const char* name : {"bare", "checkpoint-000000003"}) {
    output_of(fmt::format(
        "train plain.pbtxt --init {0}.safetensors --data x=x.npy --loss loss --out from_{0}.safetensors", name));
  }
  EXPECT_EQ(weights("from_bare"), weights("from_checkpoint-000000003"));
  expect_same_as_unbroken("--wrt b --wrt w");
}

TEST_F(Survival, ThePreviousCheckpointOutlivesDamageAndAFullDisk) {
  output_of(train("--checkpoint . --checkpoint-every 2 --epochs 2"));
  const std::string resume = train("--checkpoint . --resume --epochs 9");
  const Outcome full = shell(fmt::format("ulimit -f 2; '{}' {} 2>&1 | tail -n 1", BACKFLOW_BINARY, resume));
  EXPECT_TRUE(has(full.out, "cannot write") && has(full.out, "step 6 is whole")) << full.out;

  const auto damage = [&](const char* name, size_t cut) {
    std::string bytes = read_file(scratch.path(name));
    bytes.back() ^= 1;
    scratch.write(name, bytes.substr(0, bytes.size() - cut));
  };
  damage("checkpoint-000000006.safetensors", 0);
  const Outcome outcome = backflow(train("--checkpoint . --resume --epochs 3"));
  EXPECT_TRUE(has(outcome.err, "checksum is wrong") && has(outcome.err, "resuming after step 4 ")) << outcome.err;
  expect_same_as_unbroken("");
  damage("checkpoint-000000009.safetensors", 5);
  damage("checkpoint-000000015.safetensors", 0);
  expect_refusal(resume, "cut short");
}

TEST_F(Survival, NoCheckpointHoldsWeightsThatAreNotFinite) {
  scratch.write("root.pbtxt", R"(op { type: "Sub" input: ["x", "w"] output: "left" }
                                 op { type: "Sqr" input: "left" output: "square" }
                                 op { type: "Sqrt" input: "square" output: "loss" })");
  save_tensor(floats({1}, {1}), scratch.path("one.npy"));
  save_tensor(floats({1}, {0}), scratch.path("zero.npy"));
  expect_refusal(
      "train root.pbtxt --input w=zero.npy --data x=one.npy --loss loss --wrt w --optimizer sgd --lr 0.25 "
      "--epochs 9 --checkpoint . --checkpoint-every 1",
      "after step 5");
  EXPECT_EQ(newest_step(), 4);
  EXPECT_EQ(weights("checkpoint-000000004").at("w"), floats({1}, {1}));
}

TEST_F(Survival, AHangupIsIgnoredUnderNohup) {
  const std::string words = train("--epochs 99999999 --checkpoint . --checkpoint-every 1");
  const Outcome outcome = shell(fmt::format(
      "nohup '{}' {} 2>err & until ls checkpoint-* 2>/dev/null; do sleep 0.01; done; kill -HUP $!; sleep 0.2; "
      "kill -TERM $!; wait $!",
      BACKFLOW_BINARY, words));
  EXPECT_EQ(outcome.status, 128 + SIGTERM);
}

TEST_F(Survival, TrainingOutlivesItsStandardError) {
  output_of(train("--epochs 50 --out expected.safetensors"));
  // The last is a pipe whose reader has gone.
  for (const char* errors : {"2>&-", "2>/dev/full", "2>&1 | true"}) {
    shell(fmt::format("rm -rf run got.*; sleep 0.1; '{}' {} {}", BACKFLOW_BINARY,
                      train("--epochs 50 --checkpoint run --out got.safetensors"), errors));
    EXPECT_EQ(weights("got"), weights("expected")) << errors;
  }
}

TEST_F(Survival, NoOutputReplacesAnInputOfAnotherKind) {
  const std::string table = "a,b,c\n1,2,3\n4,5,6\n";
  scratch.write("rows.csv", table);
  save_tensors({{"unused", floats({1}, {1})}}, scratch.path("more.npz"));
  shell("mkdir folder; ln -s ../rows.csv folder/link.csv; ln -s plain.pbtxt weights.pbtxt");
  const std::string model = "plain.pbtxt --init init.safetensors --data x=rows.csv:a,b,c ";
  for (const char* name : {"rows.csv", "./folder/../rows.csv", "folder/link.csv"}) {
    expect_refusal("predict " + model + "--out " + name, "would replace rows.csv, which is read as --data");
    expect_refusal("train " + model + "--loss loss --log " + name, "would replace rows.csv");
  }
  expect_refusal("train " + model + "--loss loss --out weights.pbtxt", "read as the model");
  expect_refusal("train " + model + "--loss loss --inputs more.npz --out more.npz", "read as --inputs");
  expect_refusal("run plain.pbtxt --init init.safetensors --input x=x.npy --out init.safetensors", "read as --init");
  EXPECT_EQ(read_file(scratch.path("rows.csv")), table);
  output_of("train " + model + "--loss loss --out init.safetensors");
  EXPECT_NE(weights("init"), first_weights());
}

// The model is read before the data, so a pipe in the place of the data lets something happen in between.
TEST_F(Survival, WeightsThatCannotBeWrittenAreKeptElsewhere) {
  output_of(train("--out expected.safetensors", "plain"));
  const auto run_with = [&](const std::string& flags, const std::string& mishap) {
    return shell(
        fmt::format("rm -rf rescued-* pipe.npy; mkdir -p folder; mkfifo pipe.npy; ({}; cat x.npy) >pipe.npy & '{}' "
                    "train plain.pbtxt "
                    "--init init.safetensors --data x=pipe.npy --loss loss --lr 0.01 --batch 4 {}",
                    mishap, BACKFLOW_BINARY, flags));
  };
  const Outcome outcome = run_with("--out folder/w.npz", "rmdir folder");
  EXPECT_EQ(outcome.status, 1);
  const size_t name = outcome.err.find("kept in rescued-weights-");
  ASSERT_NE(name, std::string::npos) << outcome.err;
  EXPECT_EQ(weights(outcome.err.substr(name + 8, outcome.err.find('.', name) - name - 8)), weights("expected"));
}

TEST_F(Survival, ALogThatCannotBeWrittenCostsNoWeights) {
  shell("ln -s /dev/full log.csv");
  expect_refusal(train("--log log.csv --out got.safetensors"), "The weights are in got.safetensors");
  output_of(train("--out expected.safetensors"));
  EXPECT_EQ(weights("got"), weights("expected"));
}

TEST_F(Survival, RanksThatAreNotJoinedSaySo) {
  const auto errors = [&](const std::string& variables) {
    const Outcome outcome = shell(fmt::format("{} '{}' {}", variables, BACKFLOW_BINARY, train("")));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.err;
  };
  for (const char* variables : {"PMI_SIZE=3 PMI_RANK=1", "SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=0",
                                "SLURM_NTASKS=3 SLURM_PROCID=2", "MV2_COMM_WORLD_SIZE=3"}) {
    EXPECT_TRUE(has(errors(variables), "started 3 processes, but their ranks are not joined")) << variables;
  }
  // A batch script, a step of one task, and one process of mpirun's inside a larger step.
  for (const char* variables : {"SLURM_NTASKS=3 SLURM_PROCID=0", "SLURM_NTASKS=3 SLURM_STEP_NUM_TASKS=1",
                                "OMPI_COMM_WORLD_SIZE=1 SLURM_STEP_NUM_TASKS=3", "PMI_SIZE=1"}) {
    EXPECT_FALSE(has(errors(variables), "not joined")) << variables;
  }
}

#ifdef BACKFLOW_MPIRUN

class Mpi : public Survival {
 protected:
  // `ranks` holds mpirun's own words. All is kept on this machine. Open MPI leaks, which is no fault of the binary.
  Outcome mpirun(const std::string& ranks) const {
    return shell(
        "ASAN_OPTIONS=detect_leaks=0 '" BACKFLOW_MPIRUN
        "' --allow-run-as-root --oversubscribe --timeout 120 "
        "--mca plm isolated --mca oob_tcp_if_include lo --mca pml ob1 --mca btl self,vader "
        "--mca btl_vader_single_copy_mechanism none --mca odls_base_sigkill_timeout 0 --mca mpi_yield_when_idle 1 " +
        ranks);
  }
  static std::string ranks(int count, const std::string& words) {
    return fmt::format("-n {} '{}' {}", count, BACKFLOW_BINARY, words);
  }
};

// With batches of 5, 5 and 1 the shares are uneven, and one is empty.
TEST_F(Mpi, TwoRanksReachTheWeightsOfOneProcessAndResume) {
  const std::string alone = output_of(train("--epochs 6 --clip-norm 1 --out one.safetensors", "plain", 5));
  const std::string flags = "--clip-norm 1 --checkpoint run --resume --out two.safetensors ";
  ASSERT_EQ(mpirun(ranks(2, train(flags + "--epochs 2", "plain", 5))).status, 0);
  const Outcome outcome = mpirun(ranks(2, train(flags + "--epochs 6", "plain", 5)));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(has(outcome.err, "resuming after step 6 ")) << outcome.err;
  EXPECT_EQ(outcome.out.substr(outcome.out.find('\n')), alone.substr(alone.find('\n')));
  const TensorMap two = weights("two");
  for (const auto& [name, expected] : weights("one")) EXPECT_TRUE(is_close(two.at(name), expected, 1e-4)) << name;
}

// mpirun stands in for srun --mpi=pmix: it serves PMIx too, and its own variables are replaced by Slurm's.
TEST_F(Mpi, TasksOfSrunAreJoinedThroughPmix) {
  const Outcome outcome = mpirun(fmt::format("-n 2 env -u OMPI_COMM_WORLD_SIZE SLURM_STEP_NUM_TASKS=2 '{}' {}",
                                             BACKFLOW_BINARY, train("--checkpoint run")));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(has(backflow(train("--checkpoint run --resume")).err, "the number of processes was \"2\""));
}

// Each rank has one row. The large one is halved three times; the other takes the other branch.
TEST_F(Mpi, RanksOnDifferentBranchesFinish) {
  scratch.write("paths.pbtxt", R"(
    op { type: "ConstantFill" output: "limit" arg { name: "value" f: 2 } }
    op { type: "GT" input: ["x", "limit"] output: "large" }
    op { type: "If" input: "large"
         arg { name: "else_net" n { op { type: "Mul" input: ["x", "v"] output: "loss" } } }
         arg { name: "then_net" n {
           op { type: "Copy" input: "x" output: "loss" }
           op { type: "While" input: "more"
                arg { name: "cond_net" n { op { type: "GT" input: ["loss", "limit"] output: "more" } } }
                arg { name: "loop_net" n { op { type: "Mul" input: ["loss", "w"] output: "loss" } } } } } } })");
  save_tensors({{"v", floats({1}, {3})}, {"w", floats({1}, {0.5})}}, scratch.path("init.safetensors"));
  save_tensor(floats({2}, {16, 1}), scratch.path("x.npy"));
  const Outcome outcome = mpirun(ranks(2, train("--optimizer sgd --out w.safetensors", "paths")));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(is_close(weights("w").at("w"), floats({1}, {0.5F - 0.01F * (3 * 16 * 0.25F) / 2})));
  EXPECT_TRUE(is_close(weights("w").at("v"), floats({1}, {3 - 0.01F / 2})));
}

TEST_F(Mpi, TheDeathOfARankEndsTheRunWhichThenResumesExactly) {
  const std::string endless = train("--epochs 99999999 --checkpoint . --checkpoint-every 2");
  scratch.write("die.sh", fmt::format("'{}' {} &\n", BACKFLOW_BINARY, endless) +
                              "until ls checkpoint-* >/dev/null 2>&1; do sleep 0.01; done; kill -9 $!; wait $!");
  EXPECT_EQ(mpirun(ranks(1, endless) + " : -n 1 sh die.sh").status, 128 + SIGKILL);
  const std::string whole = fmt::format("--epochs {} ", newest_step() / 3 + 2);
  const Outcome resumed = mpirun(ranks(2, train(whole + "--checkpoint . --resume --out resumed.safetensors")));
  EXPECT_TRUE(has(resumed.err, "resuming after")) << resumed.err;
  mpirun(ranks(2, train(whole + "--out unbroken.safetensors")));
  EXPECT_EQ(weights("resumed"), weights("unbroken"));
  EXPECT_NE(weights("resumed").at("mean"), weights("init").at("mean"));
}

TEST_F(Mpi, AFaultOnOneRankStopsAllAndIsToldOnce) {
  const std::string words = train("--out never.safetensors");
  const Outcome outcome = mpirun(ranks(1, words) + " : " + ranks(1, words + " --input w=absent.npy"));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.err, "backflow: on rank 1: absent.npy")) << outcome.err;
  EXPECT_EQ(outcome.err.find("absent.npy"), outcome.err.rfind("absent.npy"));
  EXPECT_EQ(std::ranges::count(scratch.files(), "never.safetensors"), 0);
}

#endif

}  // namespace
}  // namespace backflow::test
