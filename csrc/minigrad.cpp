#include "minigrad.h"

#include "cpu/backend.h"

void mg::initialize() {
  cpu::initialize();
  Registration::run_all();
}
