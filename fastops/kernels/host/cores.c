// How many threads some CPUs are worth.
#include "fastops/team.h"

static fo_cpu known[FO_MAX_CPUS];

void fo_describe_cpu(int number, fo_cpu cpu) {
    if (number >= 0 && number < FO_MAX_CPUS && cpu.core >= 0 && cpu.core < FO_MAX_CPUS) known[number] = cpu;
}

// The threads of one core share its multipliers, so a core counts once. A wave with a task for each thread
// lasts as long as the slowest takes, so slow cores count only if they are so many that it still gains.
int fo_count_cores(const int *cpus, int count) {
    int speeds[FO_MAX_CPUS] = {0}, undescribed = 0, best = 0, best_speed = 0;
    for (int i = 0; i < count; i++) {
        if (cpus[i] >= 0 && cpus[i] < FO_MAX_CPUS && known[cpus[i]].speed)
            speeds[known[cpus[i]].core] = known[cpus[i]].speed;
        else
            undescribed++;
    }
    for (int above = FO_FULL_SPEED + 1;;) {
        int speed = 0, cores = 0;
        for (int i = 0; i < FO_MAX_CPUS; i++)
            speed = speeds[i] < above && speeds[i] > speed ? speeds[i] : speed;
        if (!speed) return best + undescribed;
        for (int i = 0; i < FO_MAX_CPUS; i++) cores += speeds[i] >= speed;
        if (cores * speed > best * best_speed) best = cores, best_speed = speed;
        above = speed;
    }
}
