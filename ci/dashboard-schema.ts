// Grafana's type for a dashboard leaves each panel's options open. This closes them with the types
// that Grafana publishes for the panels that we use. See check-dashboards.
import type * as schema from "@grafana/schema";
import type * as barchart from "@grafana/schema/dist/esm/raw/composable/barchart/panelcfg/x/BarChartPanelCfg_types.gen";
import type * as bargauge from "@grafana/schema/dist/esm/raw/composable/bargauge/panelcfg/x/BarGaugePanelCfg_types.gen";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as table from "@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen";
import type * as timeseries from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";
import type * as trend from "@grafana/schema/dist/esm/raw/composable/trend/panelcfg/x/TrendPanelCfg_types.gen";

// JSON has the values of enums, not their members.
type AsJson<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: AsJson<T[K]> } : T;

// Grafana fills in the options that a panel leaves out.
type Panel<Type, Options, Custom> = Omit<schema.Panel, "type" | "options" | "fieldConfig"> & {
  type: Type;
  options?: Partial<Options>;
  fieldConfig?: Omit<schema.FieldConfigSource, "defaults"> & {
    defaults: Omit<schema.FieldConfig, "custom"> & { custom?: Partial<Custom> };
  };
};

type Known =
  | Panel<"barchart", barchart.Options, barchart.FieldConfig>
  | Panel<"bargauge", bargauge.Options, never>
  | Panel<"stat", stat.Options, never>
  | Panel<"table", table.Options, table.FieldConfig>
  | Panel<"timeseries", timeseries.Options, timeseries.FieldConfig>
  | Panel<"trend", trend.Options, trend.FieldConfig>;

type Row = Omit<schema.RowPanel, "panels"> & { panels: Known[] };

export declare function check(
  dashboard: AsJson<Omit<schema.Dashboard, "panels"> & { panels: (Known | Row)[] }>,
): void;
