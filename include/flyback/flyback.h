/* Runs a bundle from C, with no Python and no libtorch. It may be a model's or a Triton kernel's. Link to
 * libflyback_runtime.
 *
 * No function throws. One that fails returns a status other than FLYBACK_OK, leaves its results null, and sets the
 * message that flyback_last_error() gives. Later versions only add functions, and fields at the end of the options.
 */
#ifndef FLYBACK_FLYBACK_H
#define FLYBACK_FLYBACK_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#define FLYBACK_API_VERSION 1
#define FLYBACK_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  FLYBACK_OK = 0,
  FLYBACK_BAD_INPUT = 1,   /* an argument, or a tensor that does not fit the model */
  FLYBACK_BAD_INDEX = 2,   /* an index out of range, such as a position past a cache's end */
  FLYBACK_BAD_BUNDLE = 3,  /* a file that is missing, damaged or of a newer format */
  FLYBACK_UNAVAILABLE = 4, /* a chip, driver or library that is missing or failed */
  FLYBACK_OUT_OF_MEMORY = 5,
  FLYBACK_INTERNAL_ERROR = 6 /* a bug in flyback */
} flyback_status;

/* The library's FLYBACK_API_VERSION. It serves programs built for that version or an earlier one. */
FLYBACK_API uint32_t flyback_api_version(void);

/* Why this thread's latest failed call failed. Valid until its next failure. */
FLYBACK_API const char* flyback_last_error(void);

/* A model is immutable, and any number of threads may use it at once. */
typedef struct flyback_model flyback_model;

/* In both kinds of options, `size` is the struct's own, and zero is every other field's default. */
typedef struct {
  size_t size;
  const char* device; /* "cpu", "cuda" or "cuda:1". By default cuda:0 if the bundle can run there, else the CPU */
  int verify_weights; /* reads every weight, to check it against its checksum */
} flyback_load_options;

/* A bundle holds native code: load only one that you would trust as a shared library. `options` may be null. */
FLYBACK_API flyback_status flyback_load(const char* path, const flyback_load_options* options, flyback_model** model);

/* Its instances and their outputs stay valid. */
FLYBACK_API void flyback_model_free(flyback_model* model);

FLYBACK_API DLDevice flyback_model_device(const flyback_model* model);
FLYBACK_API size_t flyback_input_count(const flyback_model* model);
FLYBACK_API size_t flyback_output_count(const flyback_model* model);

/* Null if there is no such index. */
FLYBACK_API const char* flyback_input_name(const flyback_model* model, size_t index);
FLYBACK_API const char* flyback_output_name(const flyback_model* model, size_t index);

FLYBACK_API flyback_status flyback_input_index(const flyback_model* model, const char* name, size_t* index);

typedef struct {
  DLDataType dtype; /* all zeros if a kernel's variants take several */
  int32_t ndim;
  const int64_t* shape; /* -1 for a size that may vary */
  int is_integer;       /* not a tensor to the model, so it is passed on the CPU whatever the model's device */
  int is_written;       /* a run changes the caller's tensor */
  int is_real;          /* a kernel's float, passed as a 0-d float64 tensor on the CPU */
} flyback_input_info;

/* Valid while the model is. Null if there is no such index. */
FLYBACK_API const flyback_input_info* flyback_input(const flyback_model* model, size_t index);

/* An instance has its own copy of the buffers that the model changes, such as a key-value cache. Threads may share
 * one; if it has such buffers, their runs take turns. */
typedef struct flyback_instance flyback_instance;

FLYBACK_API flyback_status flyback_instance_create(const flyback_model* model, flyback_instance** instance);

/* Puts the buffers back as they were exported. `stream` is a CUstream, or null. */
FLYBACK_API flyback_status flyback_instance_reset(flyback_instance* instance, void* stream);

/* Starts the instance's random numbers afresh, as torch.manual_seed() does PyTorch's. A new instance has the seed 0,
 * each run draws the next numbers, and a reset leaves them alone. */
FLYBACK_API flyback_status flyback_instance_seed(flyback_instance* instance, uint64_t seed);

FLYBACK_API void flyback_instance_free(flyback_instance* instance);

/* Memory on the model's device, aligned to 64 bytes on the CPU and to 256 on a GPU. `allocate` returns null if it has
 * none. On a GPU, memory is released while work that uses it may still be queued on `stream`. */
typedef struct {
  void* context;
  void* (*allocate)(void* context, size_t bytes, void* stream);
  void (*release)(void* context, void* memory, size_t bytes, void* stream);
} flyback_allocator;

typedef struct {
  size_t size;
  void* stream;                       /* the CUstream for a GPU's work */
  const flyback_allocator* allocator; /* for outputs and intermediates. Its context must outlive the outputs */
  int cpu_threads;                    /* by default OpenMP's number */
} flyback_run_options;

/* Takes the inputs in the model's order, on its device, with any strides. An integer input or output is a 0-d int64
 * tensor on the CPU. The outputs are contiguous, and the caller calls each one's deleter. `options` may be null.
 *
 * A kernel copies no input: a call that none of its variants takes is FLYBACK_BAD_INPUT. To give it your own outputs,
 * pass them all after the inputs, with an `output_count` of 0.
 *
 * On a GPU it returns once the work is queued. A failed run that may have changed the instance's buffers makes later
 * runs fail until the instance is reset. A freed output's memory goes back to the run's stream, so work on any other
 * stream must be done with it first. */
FLYBACK_API flyback_status flyback_run(flyback_instance* instance, const DLTensor* inputs, size_t input_count,
                                       DLManagedTensorVersioned** outputs, size_t output_count,
                                       const flyback_run_options* options);

/* Waits for `stream`, and reports a bad index that one of the instance's kernels met. On the CPU flyback_run() has
 * reported it already. */
FLYBACK_API flyback_status flyback_wait(flyback_instance* instance, void* stream);

/* Copies a contiguous tensor to or from a GPU, after the work on `stream`, and waits for the copy. */
FLYBACK_API flyback_status flyback_copy_to(const DLTensor* tensor, DLDevice device, void* stream,
                                           DLManagedTensorVersioned** copy);

#ifdef __cplusplus
}
#endif

#endif
