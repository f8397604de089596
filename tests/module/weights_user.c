/* Prints the status of each way to pass weights: weights_user OWN.weights OTHER.weights */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "net.h"

static _Alignas(64) char workspace[NET_WORKSPACE_BYTES + 1], copy[NET_WEIGHTS_BYTES + 64];

static const char *mapped(const char *path) {
  return mmap(NULL, NET_WEIGHTS_BYTES, PROT_READ, MAP_SHARED, open(path, O_RDONLY), 0);
}

static void show(int32_t status) { printf("%s ", net_status_name(status) + strlen("OPKILN_")); }

int main(int count, char **paths) {
  const char *own = mapped(paths[count - 2]), *other = mapped(paths[count - 1]);
  float x[8] = {0, 1}, y[16] = {0};
  show(net_set_weights(NULL, NET_WEIGHTS_BYTES));
  show(net_set_weights(other, NET_WEIGHTS_BYTES));
  show(net_set_weights(own, NET_WEIGHTS_BYTES - 1));
  show(net_set_weights(memcpy(copy + 4, own, NET_WEIGHTS_BYTES), NET_WEIGHTS_BYTES));
  show(net_run(x, y, workspace, NULL));
  show(net_set_weights(own, NET_WEIGHTS_BYTES));
  show(net_set_weights(other, NET_WEIGHTS_BYTES));
  show(net_run(x, y, workspace, NULL));
  printf("%.9g\n", y[5]);
}
