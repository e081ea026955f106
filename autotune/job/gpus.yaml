# Bandwidths are GB/s per GPU in one direction. A bare family name means its first entry.
# The efficiencies and `host_speed` are fitted to published runs (docs/benchmarks.md), unless `borrowed_from` says
# where they come from. The rest is from `source`. A PCIe card is taken without NVLink bridges.
a100-80gb: &a100
  {memory_gib: 79.15, bf16_tflops: 312, memory_bandwidth: 2039, intra_node_bandwidth: 300,
   inter_node_bandwidth: 25, host_bandwidth: 32, compute_capability: 8.0, multiprocessors: 108,
   matmul_efficiency: 0.86, attention_efficiency: 0.595, host_speed: 0.88,
   source: NVIDIA A100 SXM and DGX A100 specifications}
a100-40gb: {<<: *a100, memory_gib: 39.39, memory_bandwidth: 1555}
a800-80gb: {<<: *a100, intra_node_bandwidth: 200, source: NVIDIA A800 SXM specifications}
# Leonardo's custom part has 124 multiprocessors at 1,395 MHz, and four links to each other GPU of its node.
a100-64gb:
  {<<: *a100, memory_gib: 63.4, bf16_tflops: 354, memory_bandwidth: 1640, direct_peers: 3, gpus_per_node: 4,
   inter_node_bandwidth: 12.5, gpus_per_host_link: 1, multiprocessors: 124, borrowed_from: a100-80gb,
   source: "CINECA's specifications of Leonardo Booster"}
a100-pcie: &a100-pcie
  {<<: *a100, memory_bandwidth: 1935, intra_node_bandwidth: 32, inter_node_bandwidth: 12.5,
   matmul_efficiency: 0.75, attention_efficiency: 0.53, borrowed_from: an estimate,
   source: NVIDIA A100 PCIe specifications}
a100-pcie-40gb: {<<: *a100-pcie, memory_gib: 39.39, memory_bandwidth: 1555}
a800-pcie: {<<: *a100-pcie, source: NVIDIA A800 PCIe specifications}
a10-24gb: &a10
  {memory_gib: 22.0, bf16_tflops: 125, memory_bandwidth: 600, intra_node_bandwidth: 32,
   inter_node_bandwidth: 3.125, host_bandwidth: 32, compute_capability: 8.6, multiprocessors: 72,
   matmul_efficiency: 0.6, attention_efficiency: 0.5, borrowed_from: an estimate, source: NVIDIA A10 specifications}
a10g-24gb:
  {<<: *a10, bf16_tflops: 70, multiprocessors: 80, matmul_efficiency: 0.88, attention_efficiency: 0.8,
   source: NVIDIA A10G and AWS G5 specifications}
l40s-48gb: &l40s
  {memory_gib: 44.4, bf16_tflops: 362, memory_bandwidth: 864, intra_node_bandwidth: 32,
   inter_node_bandwidth: 12.5, host_bandwidth: 32, compute_capability: 8.9, multiprocessors: 142,
   borrowed_from: a typical GPU, source: NVIDIA L40S specifications}
l40-48gb: {<<: *l40s, bf16_tflops: 181, source: NVIDIA L40 specifications}
l20-48gb:
  {<<: *l40s, bf16_tflops: 119.5, multiprocessors: 92, matmul_efficiency: 0.9, attention_efficiency: 0.8,
   quantized_efficiency: 0.85, borrowed_from: an estimate, source: NVIDIA L20 specifications}
rtx6000-ada:
  {<<: *l40s, memory_gib: 47.4, bf16_tflops: 364, memory_bandwidth: 960, matmul_efficiency: 0.55,
   attention_efficiency: 0.45, borrowed_from: an estimate, source: NVIDIA RTX 6000 Ada Generation specifications}
# The TFLOPS are for fp32 accumulation. The card has no peer access, so its traffic goes through host memory.
rtx4090-24gb:
  {<<: *l40s, memory_gib: 23.5, bf16_tflops: 165, memory_bandwidth: 1008, intra_node_bandwidth: 16,
   multiprocessors: 128, matmul_efficiency: 0.92, attention_efficiency: 0.85, borrowed_from: an estimate,
   source: NVIDIA Ada GPU Architecture whitepaper}
# The three editions have one chip. The Max-Q has half the others' 600 W.
rtxpro6000-server: &rtxpro6000
  {memory_gib: 94.97, bf16_tflops: 480, memory_bandwidth: 1597, intra_node_bandwidth: 64,
   inter_node_bandwidth: 25, host_bandwidth: 64, compute_capability: 12.0, multiprocessors: 188,
   borrowed_from: a typical GPU, source: NVIDIA RTX PRO 6000 Blackwell Server Edition specifications}
rtxpro6000-workstation:
  {<<: *rtxpro6000, bf16_tflops: 504, memory_bandwidth: 1792,
   source: NVIDIA RTX PRO 6000 Blackwell Workstation Edition specifications}
rtxpro6000-maxq:
  {<<: *rtxpro6000, bf16_tflops: 439, memory_bandwidth: 1792, matmul_efficiency: 0.55, attention_efficiency: 0.45,
   quantized_efficiency: 0.5, borrowed_from: an estimate,
   source: NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition specifications}
h100-80gb: &h100
  {memory_gib: 79.11, bf16_tflops: 989, memory_bandwidth: 3350, intra_node_bandwidth: 450,
   inter_node_bandwidth: 50, host_bandwidth: 64, compute_capability: 9.0, multiprocessors: 132,
   matmul_efficiency: 0.7, attention_efficiency: 0.615, quantized_efficiency: 0.62,
   source: NVIDIA H100 SXM and DGX H100 specifications}
h100-pcie: &h100-pcie
  {<<: *h100, bf16_tflops: 756, memory_bandwidth: 2000, intra_node_bandwidth: 64, multiprocessors: 114,
   borrowed_from: h100-80gb, source: NVIDIA H100 PCIe specifications}
h100-nvl:
  {<<: *h100, memory_gib: 93.1, bf16_tflops: 835, memory_bandwidth: 3900, intra_node_bandwidth: 64,
   borrowed_from: h100-80gb, source: NVIDIA H100 NVL specifications}
h800-80gb: {<<: *h100, intra_node_bandwidth: 200, source: NVIDIA H800 SXM specifications}
h800-pcie: {<<: *h100-pcie, source: NVIDIA H800 PCIe specifications}
# H200 and GH200 have the H100's chip, with more and faster memory in no more power. Published runs on them
# sustain 0.82 of its rates.
h200-141gb: &h200
  {<<: *h100, memory_gib: 139.8, memory_bandwidth: 4800, matmul_efficiency: 0.575, attention_efficiency: 0.505,
   quantized_efficiency: 0.51, host_speed: 1.16, source: NVIDIA H200 SXM specifications}
h200-nvl:
  {<<: *h200, bf16_tflops: 835, intra_node_bandwidth: 64,
   borrowed_from: h200-141gb, source: NVIDIA H200 NVL specifications}
# Its efficiency is high because it has too few tensor cores to reach its power limit.
h20-96gb: &h20
  {<<: *h100, memory_gib: 95.0, bf16_tflops: 148, memory_bandwidth: 4000, multiprocessors: 78,
   matmul_efficiency: 0.92, attention_efficiency: 0.85, quantized_efficiency: 0.9,
   borrowed_from: an estimate, source: NVIDIA HGX H20 specifications}
h20-141gb: {<<: *h20, memory_gib: 139.8, memory_bandwidth: 4800}
# A node has four, as on Alps and JUPITER, with six links between each two.
gh200-96gb: &gh200
  {<<: *h200, memory_gib: 94.5, memory_bandwidth: 4000, direct_peers: 3, inter_node_bandwidth: 25, host_speed: 0.86,
   host_bandwidth: 450, gpus_per_host_link: 1, gpus_per_node: 4, source: NVIDIA GH200 specifications}
gh200-144gb: {<<: *gh200, memory_gib: 142.5, memory_bandwidth: 4900, borrowed_from: gh200-96gb}
b200-180gb: &b200
  {memory_gib: 178.35, bf16_tflops: 2250, memory_bandwidth: 7700, intra_node_bandwidth: 900,
   inter_node_bandwidth: 50, host_bandwidth: 64, compute_capability: 10.0, multiprocessors: 148,
   matmul_efficiency: 0.457, attention_efficiency: 0.425, quantized_efficiency: 0.56, host_speed: 1.16,
   source: NVIDIA HGX B200 and DGX B200 specifications}
gb200-186gb: &gb200
  {<<: *b200, memory_gib: 184.0, bf16_tflops: 2500, memory_bandwidth: 8000, host_bandwidth: 225,
   gpus_per_host_link: 1, matmul_efficiency: 0.66, attention_efficiency: 0.5, quantized_efficiency: 0.565,
   host_speed: 0.86, multiprocessors: 152, gpus_per_node: 4, nvlink_domain: 72, source: NVIDIA GB200 NVL72 specifications}
b300-288gb:
  {<<: *b200, memory_gib: 267.6, fp4_tflops: 13500, inter_node_bandwidth: 100, compute_capability: 10.3,
   matmul_efficiency: 0.59, attention_efficiency: 0.6, quantized_efficiency: 0.66,
   source: NVIDIA HGX B300 and DGX B300 specifications}
gb300-288gb:
  {<<: *gb200, memory_gib: 276.5, fp4_tflops: 15000, inter_node_bandwidth: 100, compute_capability: 10.3,
   matmul_efficiency: 0.59, attention_efficiency: 0.6, quantized_efficiency: 0.66,
   source: NVIDIA GB300 NVL72 specifications}
# AMD's GPUs are predicted only. The compute capability is the one that ROCm reports.
mi325x-256gb: &mi325x
  {vendor: amd, memory_gib: 255.98, bf16_tflops: 1307, memory_bandwidth: 6000, intra_node_bandwidth: 448,
   direct_peers: 7, inter_node_bandwidth: 50, host_bandwidth: 64, compute_capability: 9.4, multiprocessors: 304,
   multicast: false, matmul_efficiency: 0.47, attention_efficiency: 0.36, quantized_efficiency: 0.5,
   host_speed: 1.16, source: AMD Instinct MI325X data sheet}
mi300x-192gb:
  {<<: *mi325x, memory_gib: 191.9, memory_bandwidth: 5300, host_speed: 1, borrowed_from: mi325x-256gb,
   source: AMD Instinct MI300X data sheet}
mi355x-288gb:
  {<<: *mi325x, memory_gib: 287.98, bf16_tflops: 2517, memory_bandwidth: 8000, intra_node_bandwidth: 538,
   compute_capability: 9.5, multiprocessors: 256, borrowed_from: mi325x-256gb,
   source: AMD Instinct MI355X data sheet}
# This is one of the package's two dies, which is what a rank gets, in a node like LUMI's and Frontier's. Three
# links of 50 GB/s leave the package from it. ROCm reports 9.0, but it has no fp8, so it counts as 8.0.
mi250x-64gb:
  {<<: *mi325x, memory_gib: 63.98, bf16_tflops: 191.5, memory_bandwidth: 1638, intra_node_bandwidth: 150,
   direct_peers: null, inter_node_bandwidth: 12.5, host_bandwidth: 36, gpus_per_host_link: 1,
   compute_capability: 8.0, multiprocessors: 110, matmul_efficiency: 0.6, attention_efficiency: 0.35,
   host_speed: 0.88, borrowed_from: an estimate, source: AMD Instinct MI250X data sheet}
# This is one core, as a rank of `--backend cpu`. The figures are rough, and a study corrects them.
cpu:
  {memory_gib: 8, bf16_tflops: 0.05, memory_bandwidth: 4, intra_node_bandwidth: 0.5, inter_node_bandwidth: 0.5,
   host_bandwidth: 4, compute_capability: 1.0, multiprocessors: 1, source: a rough x86 core}
