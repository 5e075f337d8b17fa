/* A libnvidia-ml.so.1 that the real pynvml loads.
 *
 * It answers from the file named by STANDIN_NVML, which has a line "GPU.Call=answer" for each thing it knows; GPU is
 * an index, or "-" for calls about the whole system. An answer is a list of numbers, a text, "!CODE" for an error,
 * "!hang" or "!crash". A call with no line is not supported, and "!13" is one that the driver lacks.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, SYSTEM = -1 };
typedef void *Device;
typedef unsigned long long Big;

static char text[1024];
enum { NUMBERS = 32, MIG_SLOTS = 7, MIG_SHIFT = 16 };
static Big numbers[NUMBERS];

static int answer(long gpu, const char *call) {
    char key[128], line[1024];
    int length = gpu == SYSTEM ? sprintf(key, "-.%s=", call) : sprintf(key, "%ld.%s=", gpu, call);
    FILE *file = fopen(getenv("STANDIN_NVML"), "r");
    int found = 0;
    while (!found && fgets(line, sizeof line, file)) found = !strncmp(line, key, length);
    fclose(file);
    if (!found) return NOT_SUPPORTED;
    line[strcspn(line, "\n")] = 0;
    strcpy(text, line + length);
    while (!strcmp(text, "!hang")) pause();
    if (!strcmp(text, "!crash")) raise(SIGSEGV);
    if (text[0] == '!') return atoi(text + 1);
    char *rest = text;
    for (int i = 0; i < NUMBERS; i++) numbers[i] = strtoull(rest, &rest, 0);
    return SUCCESS;
}

#define ASK(gpu, call) do { int status = answer(gpu, call); if (status) return status; } while (0)
#define INDEX(device) ((long)(device) - 1)
#define TEXT(call) int nvmlDeviceGet##call(Device d, char *out, unsigned size) \
    { ASK(INDEX(d), #call); snprintf(out, size, "%s", text); return SUCCESS; }
#define ONE(call, type) int nvmlDeviceGet##call(Device d, type *out) \
    { ASK(INDEX(d), #call); *out = numbers[0]; return SUCCESS; }
#define TWO(call) int nvmlDeviceGet##call(Device d, unsigned *a, unsigned *b) \
    { ASK(INDEX(d), #call); *a = numbers[0]; *b = numbers[1]; return SUCCESS; }

int nvmlInitWithFlags(unsigned flags) { return answer(SYSTEM, "Init"); }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "a stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { ASK(SYSTEM, "Driver"); snprintf(out, size, "%s", text); return SUCCESS; }
int nvmlSystemGetCudaDriverVersion(int *out) { ASK(SYSTEM, "Cuda"); *out = numbers[0]; return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *out) { ASK(SYSTEM, "Count"); *out = numbers[0]; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) { ASK(index, "Handle"); *out = (Device)(index + 1L); return SUCCESS; }

TEXT(Name)
TEXT(Serial)
ONE(PowerUsage, unsigned)
ONE(PcieReplayCounter, unsigned)
TWO(CudaComputeCapability)
TWO(MigMode)
TWO(EccMode)
ONE(ComputeMode, unsigned)
ONE(PerformanceState, unsigned)
ONE(CurrPcieLinkWidth, unsigned)
ONE(RetiredPagesPendingStatus, unsigned)
ONE(NumaNodeId, unsigned) /* only a GPU whose memory is a NUMA node answers */
ONE(PersistenceMode, unsigned)
ONE(CurrentClocksThrottleReasons, Big) /* only its older name, as before driver 535 */

/* "MigDevices" lists the UUIDs of a GPU's instances. An instance's handle is its GPU's, with its place above that. */
static int mig_uuid(long gpu, unsigned slot, char **uuid) {
    if (answer(gpu, "MigDevices")) return NOT_FOUND;
    for (*uuid = strtok(text, " "); *uuid && slot; slot--) *uuid = strtok(NULL, " ");
    return *uuid ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetMaxMigDeviceCount(Device d, unsigned *out) { *out = MIG_SLOTS; return SUCCESS; }

int nvmlDeviceGetMigDeviceHandleByIndex(Device d, unsigned slot, Device *out) {
    char *uuid;
    *out = (Device)((long)d | (slot + 1L) << MIG_SHIFT);
    return mig_uuid(INDEX(d), slot, &uuid);
}

int nvmlDeviceGetUUID(Device d, char *out, unsigned size) {
    long place = (long)d >> MIG_SHIFT, gpu = INDEX(d) - (place << MIG_SHIFT);
    char *uuid = text;
    int status = place ? mig_uuid(gpu, place - 1, &uuid) : answer(gpu, "UUID");
    if (!status) snprintf(out, size, "%s", uuid);
    return status;
}

int nvmlDeviceGetTemperature(Device d, int sensor, unsigned *out) {
    ASK(INDEX(d), "Temperature");
    *out = numbers[0];
    return SUCCESS;
}

int nvmlDeviceGetClockInfo(Device d, int clock, unsigned *out) {
    ASK(INDEX(d), "ClockInfo"); /* of graphics, the SMs and memory */
    *out = numbers[clock];
    return SUCCESS;
}

int nvmlDeviceGetNvLinkErrorCounter(Device d, unsigned link, int counter, Big *out) {
    ASK(INDEX(d), "NvLinkErrorCounter"); /* replays and recoveries, on each link */
    *out = numbers[counter];
    return SUCCESS;
}

int nvmlDeviceGetP2PStatus(Device d, Device other, int capability, int *out) {
    ASK(INDEX(d), "P2PStatus"); /* with any other GPU: 0 works, 1 not with this chipset, 2 not with this GPU */
    *out = numbers[0];
    return SUCCESS;
}

struct Sram { unsigned version; Big counts[11]; unsigned threshold_exceeded; };
int nvmlDeviceGetSramEccErrorStatus(Device d, struct Sram *out) {
    ASK(INDEX(d), "SramEccErrorStatus"); /* whether the threshold is exceeded */
    out->threshold_exceeded = numbers[0];
    return SUCCESS;
}

int nvmlDeviceGetRepairStatus(Device d, unsigned *version_channel_tpc) {
    ASK(INDEX(d), "RepairStatus"); /* whether a channel's repair is pending, and a TPC's */
    version_channel_tpc[1] = numbers[0], version_channel_tpc[2] = numbers[1];
    return SUCCESS;
}

int nvmlDeviceGetUnrepairableMemoryFlag_v1(Device d, unsigned *version_flag) {
    ASK(INDEX(d), "UnrepairableMemoryFlag");
    version_flag[1] = numbers[0];
    return SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(Device d, int uncorrected, int lifetime, Big *out) {
    ASK(INDEX(d), "TotalEccErrors"); /* corrected and uncorrected since the driver loaded, then both for life */
    *out = numbers[2 * lifetime + uncorrected];
    return SUCCESS;
}

int nvmlDeviceGetRemappedRows(Device d, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    ASK(INDEX(d), "RemappedRows");
    *corrected = numbers[0], *uncorrected = numbers[1], *pending = numbers[2], *failed = numbers[3];
    return SUCCESS;
}

int nvmlDeviceGetNvLinkState(Device d, unsigned link, unsigned *up) {
    ASK(INDEX(d), "NvLinkState"); /* a 0 or 1 for each link */
    if (link >= strlen(text)) return NOT_SUPPORTED;
    *up = text[link] == '1';
    return SUCCESS;
}

struct Fabric { unsigned char cluster[16]; int status; unsigned clique; unsigned char state; };
int nvmlDeviceGetGpuFabricInfo(Device d, struct Fabric *out) {
    ASK(INDEX(d), "GpuFabricInfo"); /* state, status, clique, health mask, and a number for the cluster's UUID */
    *out = (struct Fabric){.state = numbers[0], .status = numbers[1], .clique = numbers[2]};
    memcpy(out->cluster, &numbers[4], sizeof(Big));
    return SUCCESS;
}

struct FabricV2 { unsigned version; struct Fabric fabric; unsigned health; };
int nvmlDeviceGetGpuFabricInfoV(Device d, struct FabricV2 *out) {
    int status = answer(INDEX(d), "GpuFabricInfoV"); /* needs a line only to fail: "!13" on driver 535 */
    if (status == NOT_SUPPORTED) status = nvmlDeviceGetGpuFabricInfo(d, &out->fabric);
    out->health = numbers[3];
    return status;
}

struct Field { unsigned id, scope; long long timestamp, latency; int type, status; Big value; };
int nvmlDeviceGetFieldValues(Device d, int count, struct Field *fields) {
    for (struct Field *field = fields; field < fields + count; field++) {
        char name[32];
        sprintf(name, "Field%u", field->id);
        field->status = answer(INDEX(d), name);
        field->value = numbers[0];
    }
    return SUCCESS;
}

struct Process { unsigned pid; Big memory; unsigned gpu_instance, compute_instance; };
static int processes(Device d, const char *call, unsigned *count, struct Process *out) {
    ASK(INDEX(d), call); /* a pid and its memory for each, or 0; memory of -1 is not available */
    for (*count = 0; 2 * *count < NUMBERS && numbers[2 * *count]; ++*count)
        if (out) out[*count] = (struct Process){numbers[2 * *count], numbers[2 * *count + 1]};
    return *count && !out ? INSUFFICIENT_SIZE : SUCCESS;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Device d, unsigned *n, struct Process *out) { return processes(d, "Process", n, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Device d, unsigned *n, struct Process *out) { return processes(d, "GraphicsProcess", n, out); }

struct PciInfo { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char id[32]; };
int nvmlDeviceGetPciInfo_v3(Device d, struct PciInfo *out) {
    ASK(INDEX(d), "PciInfo");
    snprintf(out->id, sizeof out->id, "%.31s", text);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device d, Big *total_free_used) {
    ASK(INDEX(d), "MemoryInfo");
    memcpy(total_free_used, numbers, 3 * sizeof(Big));
    return SUCCESS;
}
