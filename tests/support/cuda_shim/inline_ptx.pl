# Turns each asm statement that has an instruction into a call that hands its text and operands to the shim.
sub call {
  local $_ = shift;
  s/"memory"//;
  s/(?<=\s):(?=\s)/,/g;
  s/,[\s\\,]*(?=,|$)//g;
  s/(?:"[=+]?\w"|\bsum)\(/shim::operand(/g;
  return "shim::ptx($_);";
}
s/\basm(?: volatile)?\((?!"")(.*?)\);(?!")/call($1)/gse;
s/^extern __shared__ .*launch_memory.*$/using shim::launch_memory;/m;
