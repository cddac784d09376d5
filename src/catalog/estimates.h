/*
 * Makes the plans of our own queries independent of statistics.
 *
 * Several of our tables are queues, which grow from no row to a million between two runs of
 * ANALYZE. A plan that was chosen for one row then takes quadratic time. So while a catalog query
 * is planned, each of our tables appears to have the same large size and no column statistics. The
 * tests therefore see the same plans as every production database. Users' queries are not affected.
 */
#pragma once

/* Installs the planner hooks. */
void install_estimate_hooks(void);

/* True while catalog/query.c runs a query. */
extern bool use_fixed_estimates;
