/* A GenTL producer that is TLSimu, except where the hooks of gentl.py say otherwise.
 * Functions that are not defined here resolve to TLSimu's own. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

enum { SUCCESS = 0, ERR_IO = -1010, ERR_TIMEOUT = -1011 };
enum { TYPE_STRING = 1, TYPE_BOOL8 = 11, TYPE_SIZET = 12 };
enum { BUFFER_INFO_BASE = 0, BUFFER_INFO_SIZE = 1, URL_INFO_URL = 0 };
enum { STREAM_INFO_NUM_AWAIT_DELIVERY = 5 };
enum { FIRST_REGISTER = 0x10000 }; /* TLSimu's own registers lie below. */

typedef struct { uint64_t id; ptrdiff_t offset; size_t length; } Chunk;

/* Returns how many bytes of `value` replace the answer, 0 to leave it, or an error code. */
typedef int InfoHook(int command, int64_t *value);

struct {
  int (*access_register)(int write, uint64_t address, void *value);
  InfoHook *buffer_info, *stream_info;
  void (*queued)(void *buffer);
  int (*paint)(void *buffer, void *memory, size_t size); /* Returns 0 to lose the frame. */
  const char *description_url;
  int unplugged, event_error;
  Chunk chunk;
  uint64_t flushed; /* Frames that were taken, and thrown away before anyone fetched them. */
} rig;

static void *camera_port, *stream;

int IFGetNumDevices(void *interface, uint32_t *count) {
  int status = REAL(IFGetNumDevices)(interface, count);
  if (rig.unplugged) *count = 0;
  return status;
}

int DevGetPort(void *device, void **port) {
  int status = REAL(DevGetPort)(device, port);
  camera_port = *port;
  return status;
}

int DevClose(void *device) {
  camera_port = NULL;
  return REAL(DevClose)(device);
}

int GCGetPortURLInfo(void *port, uint32_t index, int command, int *type, char *out, size_t *size) {
  if (port != camera_port || command != URL_INFO_URL || !rig.description_url)
    return REAL(GCGetPortURLInfo)(port, index, command, type, out, size);
  if (type) *type = TYPE_STRING;
  if (out) strncpy(out, rig.description_url, *size);
  *size = strlen(rig.description_url) + 1;
  return SUCCESS;
}

int GCReadPort(void *port, uint64_t address, void *value, size_t *size) {
  if (port == camera_port && rig.unplugged) return ERR_IO;
  if (port == camera_port && address >= FIRST_REGISTER) return rig.access_register(0, address, value);
  return REAL(GCReadPort)(port, address, value, size);
}

int GCWritePort(void *port, uint64_t address, void *value, size_t *size) {
  if (port == camera_port && rig.unplugged) return ERR_IO;
  if (port == camera_port && address >= FIRST_REGISTER) return rig.access_register(1, address, value);
  return REAL(GCWritePort)(port, address, value, size);
}

static int amend(int status, InfoHook *hook, int command, int *type, void *out, size_t *size) {
  int64_t value;
  int length = hook ? hook(command, &value) : 0;
  if (length <= 0) return length ? length : status;
  if (status != SUCCESS) {
    if (type) *type = length == 1 ? TYPE_BOOL8 : TYPE_SIZET;
    *size = length;
  }
  if (out) memcpy(out, &value, *size);
  return SUCCESS;
}

int DSGetInfo(void *handle, int command, int *type, void *out, size_t *size) {
  int status = REAL(DSGetInfo)(handle, command, type, out, size);
  return amend(status, rig.stream_info, command, type, out, size);
}

int DSGetBufferInfo(void *handle, void *buffer, int command, int *type, void *out, size_t *size) {
  int status = REAL(DSGetBufferInfo)(handle, buffer, command, type, out, size);
  return amend(status, rig.buffer_info, command, type, out, size);
}

int DSGetBufferChunkData(void *handle, void *buffer, Chunk *chunks, size_t *count) {
  *count = rig.chunk.length ? 1 : 0;
  if (chunks && *count) *chunks = rig.chunk;
  return SUCCESS;
}

int DSQueueBuffer(void *handle, void *buffer) {
  stream = handle;
  if (rig.queued) rig.queued(buffer);
  return REAL(DSQueueBuffer)(handle, buffer);
}

int DSFlushQueue(void *handle, int operation) {
  size_t waiting = 0, word = sizeof(size_t);
  int type;
  REAL(DSGetInfo)(handle, STREAM_INFO_NUM_AWAIT_DELIVERY, &type, &waiting, &word);
  rig.flushed += waiting;
  return REAL(DSFlushQueue)(handle, operation);
}

int EventGetData(void *event, void *out, size_t *size, uint64_t timeout_ms) {
  if (rig.event_error) return rig.event_error;
  int status = REAL(EventGetData)(event, out, size, timeout_ms);
  if (status != SUCCESS || !rig.paint) return status;

  void *buffer = *(void **)out, *memory; /* Only new-buffer events are ever waited for. */
  size_t bytes, word = sizeof(size_t);
  int type;
  REAL(DSGetBufferInfo)(stream, buffer, BUFFER_INFO_BASE, &type, &memory, &word);
  REAL(DSGetBufferInfo)(stream, buffer, BUFFER_INFO_SIZE, &type, &bytes, &word);
  if (rig.paint(buffer, memory, bytes)) return SUCCESS;
  DSQueueBuffer(stream, buffer);
  return ERR_TIMEOUT;
}
