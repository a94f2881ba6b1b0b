// Tables, with a thread for each channel, and the two functions that begin with them.
#include "../buffers.h"
#include "elements.cuh"
#include "launch.cuh"

namespace {

struct TablesJob {
  actnn_table first, second;  // an unused one has no channels
};

ACTNN_DEVICE void fill(const actnn_table& table) {
  for (int64_t channel = thread_index(); channel < table.channels; channel += thread_count()) {
    if (table.dtype == ACTNN_FLOAT32) fill_channel<float, DeviceAccess>(table, channel);
    if (table.dtype == ACTNN_BFLOAT16) fill_channel<BFloat16, DeviceAccess>(table, channel);
    if (table.dtype == ACTNN_FLOAT16) fill_channel<Float16, DeviceAccess>(table, channel);
  }
}

__global__ void __launch_bounds__(kThreads, 2) tables_kernel(const TablesJob job) {
  fill(job.first);
  fill(job.second);
}

}  // namespace

int actnn_fill_tables(const actnn_launch* launch, const actnn_table* tables, int32_t count) {
  if (int status = check_tables(tables, count)) return status;
  const TablesJob job = {tables[0], count > 1 ? tables[1] : actnn_table{}};
  const bool first_is_longer = job.first.channels > job.second.channels;
  return start(launch, tables_kernel, (first_is_longer ? job.first : job.second).channels, job);
}

int actnn_keep(const actnn_launch* launch, const actnn_layout* layout, const actnn_keep_job* job) {
  if (int status = check_layout(*layout, job->buffer, job->bytes)) return status;
  return keep(launch, *layout, *job);
}

int actnn_rebuild(const actnn_launch* launch, const actnn_layout* layout,
                  const actnn_rebuild_job* job) {
  if (int status = check_layout(*layout, job->buffer, job->bytes)) return status;
  return rebuild(launch, *layout, *job);
}
